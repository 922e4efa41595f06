"""Sits between nodes and acts on their traffic. It knows flows and bytes, and nothing of learning."""

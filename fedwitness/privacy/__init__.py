"""Runs the attacks on privacy after training: builds what each observer holds, and scores each guess."""

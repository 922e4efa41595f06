"""Verifies Fabric blocks from their bytes alone, as a peer would, and trusts no validation flag."""

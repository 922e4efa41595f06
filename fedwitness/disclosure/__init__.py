"""Opens a client's commitments to an auditor, who trains again and compares."""

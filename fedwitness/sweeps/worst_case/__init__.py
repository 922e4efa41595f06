"""A rule's worst case: a sweep over rules, attacks, skews and seeds, with tables and heat maps of its own."""

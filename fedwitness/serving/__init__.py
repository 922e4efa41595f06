"""One role on one host: what `fedwitness serve` and `fedwitness silo` do."""

"""The back end `packets`: a router that hands selected IP packets to taps. Linux only, and it needs the extra."""

"""The prolog and the epilog, written once for every scheduler."""

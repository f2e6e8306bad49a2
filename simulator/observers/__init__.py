"""Records the runs of other libraries, by patching them for as long as a recording lasts."""

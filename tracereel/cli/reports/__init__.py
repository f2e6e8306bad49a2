"""What `inspect` prints for each kind of run, as text and as JSON."""

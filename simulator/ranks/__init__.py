"""Several processes: starting them, finding one's place among them, and recording them into one trace."""

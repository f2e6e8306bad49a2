"""Puts a Hub model in the cache, or says why it cannot and exits with 1."""

import sys

from simulator.errors import InputError
from simulator.models.sources import locate

if __name__ == "__main__":
    try:
        locate(sys.argv[1])
    except InputError as error:
        sys.exit(str(error))

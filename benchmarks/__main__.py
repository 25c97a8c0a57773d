"""`python -m benchmarks`."""

from benchmarks.peers.main import main

if __name__ == "__main__":
    main()

"""`python -m envpool_mgr` is the `envpool-mgr` command."""

from envpool_mgr._cli import main

if __name__ == "__main__":
    main()

#!/usr/bin/env python
"""The same program as the installed `clm`."""

from clmsite.cli import main

if __name__ == "__main__":
    main()

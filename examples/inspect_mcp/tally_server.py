"""An ordinary MCP server that keeps a total in its memory. Usage: tally_server.py PORT"""

import sys

from mcp.server import MCPServer

server, numbers = MCPServer("tally", log_level="WARNING"), []


@server.tool()
def add(number: int) -> int:
    """Adds a positive number to the tally, and returns the total."""
    if number <= 0:
        raise ValueError("The number must be positive.")
    numbers.append(number)
    return sum(numbers)


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))

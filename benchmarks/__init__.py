"""Times jirx beside other engines. docs/performance.md has the commands and the results."""

"""The `bharal` command. Each subpackage parses one command, calls the library, and prints."""

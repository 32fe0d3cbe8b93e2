"""Gets messages from the hooks in an SDK, the lines of a CLI, and session files."""

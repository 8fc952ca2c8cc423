"""From the text of a reply, as it comes, to reasoning, content and tool calls."""

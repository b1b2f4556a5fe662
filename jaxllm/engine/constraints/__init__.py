"""Structured output: from a request's schema or tools to a grammar, and from that to a mask for each step."""

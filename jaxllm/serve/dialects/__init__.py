"""The APIs that HTTP callers speak. Each translates its requests into an `Ask`, and chunks into its replies."""

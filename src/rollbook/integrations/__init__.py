"""One thin file per outside trainer. Each uses only that trainer's public extension points."""

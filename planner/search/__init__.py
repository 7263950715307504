"""The search over layouts, and the reasons for its choice."""

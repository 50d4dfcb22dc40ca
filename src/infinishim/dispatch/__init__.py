"""The engine: it describes a call, keeps a plan for it, and shows it to torch.compile. Knows no operator."""

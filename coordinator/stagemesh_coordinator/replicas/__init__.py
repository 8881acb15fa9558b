"""The workers that a coordinator knows, starts and watches."""

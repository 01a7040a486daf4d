"""Many runs from one description: algorithms × envs × settings × seeds."""

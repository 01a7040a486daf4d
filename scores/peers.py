"""SBX on the RL Baselines3 Zoo's MuJoCo settings, recorded by Rollbook's callback."""

import numpy as np

import rollbook as rb


def sbx(algorithm, env, steps, seed, out, episodes):
    import sbx
    from stable_baselines3.common.noise import NormalActionNoise

    from rollbook.integrations.sb3 import RollbookCallback

    options = {"learning_starts": 10_000, "batch_size": 256, "seed": seed}
    if algorithm != "sac":
        options |= {"learning_rate": 1e-3, "action_noise": NormalActionNoise(0, np.full(6, 0.1))}
    model = getattr(sbx, algorithm.upper())("MlpPolicy", env, **options)
    with rb.Run(out, {"algorithm": f"SBX {algorithm}", "env": env, "seed": seed}) as run:
        model.learn(steps, callback=RollbookCallback(run))
        run.evaluate(
            lambda obs: model.predict(obs, deterministic=True)[0],
            env,
            episodes=episodes,
            mode="deterministic",
        )

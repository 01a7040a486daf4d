"""Other envs, widths and networks than those that were tuned on, from Python and as a command."""

from functools import partial

from benchmarks.training import DQNS, PLAIN, PPOS, compiled, off_policy, on_host, on_policy


def both_ways(row):
    ours = row.contenders["Rollbook"]
    command = {"Rollbook": ours, "Rollbook, command": partial(ours, as_command=True)}
    return row._replace(name=f"untuned-{row.name}", contenders=command | row.contenders)


ONE_HOPPER = on_policy("ppo", "Hopper-v5", 12, 1, 2048, 10, 64)
MANY_CARS = on_policy("ppo", "MountainCar-v0", 30, 128, 32, 4, 1024, hidden=(128, 128, 128))
WIDE_ACROBOT = on_policy("ppo", "Acrobot-v1", 14, 128, 32, 4, 512, hidden=(512, 512))
WIDE_DQN = off_policy("dqn", "Acrobot-v1", 40, 16, 16, 256, 8, hidden=(512, 512), **PLAIN)
NARROW_SAC = off_policy("sac", "Ant-v5", 100, 4, 16, 64, 2, hidden=(96, 96))
UNEVEN_TD3 = off_policy("td3", "Walker2d-v5", 50, 1, 50, 100, 1, hidden=(400, 300))
ROWS = [
    both_ways(on_host("ppo-hopper", 2, ONE_HOPPER, *PPOS)),
    both_ways(on_host("ppo-mountaincar", 2, MANY_CARS, *PPOS)),
    both_ways(compiled("ppo-gymnax-acrobot", 2, WIDE_ACROBOT)),
    both_ways(on_host("dqn-acrobot", 2, WIDE_DQN, *DQNS)),
    both_ways(on_host("sac-ant", 1.5, NARROW_SAC, "SBX SAC")),
    both_ways(on_host("td3-walker", 1.5, UNEVEN_TD3, "SBX TD3")),
]

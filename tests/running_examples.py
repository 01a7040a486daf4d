"""Running a file of examples/ on another env, and without the lines that Rollbook adds."""

import re
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"
WRITER = [
    (r'rollbook\.Run\(("[^"]+").*', r"SummaryWriter(\1)"),
    (r"envs = writer\.track\(envs\)", ""),
]
WRITER += [("import rollbook", "from torch.utils.tensorboard import SummaryWriter")]
UNDO = {
    "single_file_ppo": WRITER,
    "single_file_dqn": WRITER,
    "single_file_resuming": [],
    "compiled_loop": [(r"rollbook\.raw_step.*", "None"), (r"rollbook\.record_seeds.*", "")],
    "with_sb3": [(r"callbacks \+= .*", "")],
    "with_skrl": [
        (r"run: Run = resumed.*", ""),
        (r"run\.track", ""),
        (r"recorded\(PPO, run\)", "PPO"),
        (r" - agent\.timesteps_done", ""),
    ],
    "with_rllib": [(r"\.callbacks\(callbacks.*", "")],
    "with_brax": [(r"resumable\((.*), .*", r"\1")],
    "with_torchrl": [
        (r"run: Run = resumed.*", ""),
        (r"recorded\(collector, run\)", "collector"),
        (r"run\.log.*", ""),
    ],
}


def source(name, env=None, steps=None, *, plain=False, changes=()):
    """`env` is Python source, such as a quoted id."""
    text = (EXAMPLES / f"{name}.py").read_text()
    own = re.search(r"ENV, STEPS = (.*), (.*)", text)
    text = text.replace(own[0], f"ENV, STEPS = {env or own[1]}, {steps or own[2]}")
    for pattern, replacement in [*UNDO[name] * plain, *changes]:
        text, count = re.subn(pattern, replacement, text)
        assert count, f"{name} has no {pattern}"
    return text


def run_example(name, *arguments, **options):
    """The script's variables at its end."""
    variables = {"__name__": "__main__"}
    exec(compile(source(name, *arguments, **options), name, "exec"), variables)
    return variables

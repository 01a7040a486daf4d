"""A TorchRL collector, whose episodes span its batches.

If you stop it, the same command goes on.
"""

from pathlib import Path

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, SerialEnv
from torchrl.modules import OneHotCategorical, ProbabilisticActor
from torchrl.objectives.value.functional import reward2go

from rollbook.integrations.torchrl import Run, recorded, resumed

ENV, STEPS = "CartPole-v1", 20_000
CHECKPOINT = Path("torchrl.pt")

saved = torch.load(CHECKPOINT) if CHECKPOINT.exists() else {}
run: Run = resumed("runs/with_torchrl", saved.get("collector"), config={"seed": 0, "lr": 0.05})
torch.manual_seed(0)
env = SerialEnv(4, lambda: GymEnv(ENV))
env.set_seed(0)
network = torch.nn.Linear(env.observation_spec["observation"].shape[-1], 2)
module = TensorDictModule(network, ["observation"], ["logits"])
policy = ProbabilisticActor(module, ["logits"], distribution_class=OneHotCategorical)
optimiser = torch.optim.Adam(network.parameters(), lr=0.05)
collector = Collector(env, policy, frames_per_batch=256, total_frames=STEPS // 256 * 256)
collector = recorded(collector, run)
if saved:
    collector.load_state_dict(saved["collector"])  # The policy's weights are in it.
    optimiser.load_state_dict(saved["optimiser"])

for number, batch in enumerate(collector, 1):
    returns = reward2go(batch["next", "reward"], batch["next", "done"], 0.98)[..., 0]
    log_probs = OneHotCategorical(logits=network(batch["observation"])).log_prob(batch["action"])
    loss = -(log_probs * (returns - returns.mean(dim=0))).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    run.log({"losses/policy_loss": loss})
    if number % 10 == 0:
        states = {"collector": collector.state_dict(), "optimiser": optimiser.state_dict()}
        torch.save(states, "torchrl.tmp")
        Path("torchrl.tmp").replace(CHECKPOINT)

"""A TorchRL collector, whose episodes span its batches."""

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, SerialEnv
from torchrl.modules import OneHotCategorical, ProbabilisticActor
from torchrl.objectives.value.functional import reward2go

from rollbook.integrations.torchrl import Run, recorded

ENV, STEPS = "CartPole-v1", 20_000

run = Run("runs/with_torchrl", config={"env": ENV})
torch.manual_seed(0)
env = SerialEnv(4, lambda: GymEnv(ENV))
env.set_seed(0)
network = torch.nn.Linear(env.observation_spec["observation"].shape[-1], 2)
module = TensorDictModule(network, ["observation"], ["logits"])
policy = ProbabilisticActor(module, ["logits"], distribution_class=OneHotCategorical)
optimiser = torch.optim.Adam(network.parameters(), lr=0.05)
collector = Collector(env, policy, frames_per_batch=256, total_frames=STEPS // 256 * 256)

for batch in recorded(collector, run):
    returns = reward2go(batch["next", "reward"], batch["next", "done"], 0.98)[..., 0]
    log_probs = OneHotCategorical(logits=network(batch["observation"])).log_prob(batch["action"])
    loss = -(log_probs * (returns - returns.mean(dim=0))).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    run.log({"losses/policy_loss": loss})

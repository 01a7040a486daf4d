"""Two processes, one run. Stop it at any moment, and the same command goes on.

GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/with_torchrun.py
"""

import sys
from pathlib import Path

import gymnasium as gym
import torch
import torch.distributed as dist

import rollbook as rb

ITERATIONS = int(sys.argv[1]) if sys.argv[1:] else 100
CHECKPOINT = Path("ranks.pt")

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
optimiser = torch.optim.Adam(model.parameters(), 0.05)

resume = "restart"  # With no checkpoint, the weights start afresh, and so must the curve.
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT, weights_only=True)
    model.load_state_dict(saved["model"])
    optimiser.load_state_dict(saved["optimiser"])
    resume = saved["runs"][rank]

with rb.Run("runs/ranks", resume=resume, rank=rank, world_size=world_size) as run:
    envs = run.track(gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 4))
    obs, _ = envs.reset(seed=run.step + 4 * rank)
    while run.iterations < ITERATIONS:
        seen, actions, ends = [], [], []
        for _ in range(128):
            seen.append(torch.tensor(obs))
            with torch.no_grad():
                actions.append(torch.distributions.Categorical(logits=model(seen[-1])).sample())
            obs, _, terminated, _, _ = envs.step(actions[-1].numpy())
            ends.append(torch.tensor(terminated))

        # REINFORCE, where an action is blamed for the falls that soon follow it.
        blame = [torch.zeros(4)]
        for ended in reversed(ends):
            blame.insert(0, torch.where(ended, 1.0, 0.95 * blame[0]))
        costs = torch.stack(blame[:-1])
        policy = torch.distributions.Categorical(logits=model(torch.stack(seen)))
        loss = (policy.log_prob(torch.stack(actions)) * (costs - costs.mean())).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        run.log({"loss": loss})
        run.mark_iteration()

        if run.iterations % 5 == 0:
            states = [None] * world_size
            dist.all_gather_object(states, run.state_dict())
            if rank == 0:
                weights = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
                torch.save({**weights, "runs": states}, "ranks.tmp")
                Path("ranks.tmp").replace(CHECKPOINT)

dist.barrier()
if rank == 0:
    print(rb.read("runs/ranks").episodes.last(20).summary())
dist.destroy_process_group()

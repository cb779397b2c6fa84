"""REINFORCE teaches a walker to stay near the origin."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(7)
rng = np.random.default_rng(7)
policy = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 2)).cuda()
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)

for episode in range(8):
    position, log_probs, rewards = rng.normal(), [], []
    for _ in range(6):
        probs = policy(torch.tensor([position], dtype=torch.float32).cuda()).softmax(-1)
        action = int(rng.random() < probs[1].item())
        log_probs.append(probs.log()[action])
        position += action - 0.5
        rewards.append(-abs(position))
    returns = torch.tensor(np.cumsum(rewards[::-1])[::-1].copy(), dtype=torch.float32).cuda()
    loss = -(torch.stack(log_probs) * (returns - returns.mean())).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"episode {episode} reward {sum(rewards):.6f}")
torch.save(policy.state_dict(), "model.pt")

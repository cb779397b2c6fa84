"""A regression with a learnt noise level, by an optimizer that is built before the model moves."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class QuasiHyperbolic(torch.optim.Optimizer):
    def __init__(self, params, lr, beta=0.9, nu=0.7):
        super().__init__(params, {"lr": lr, "beta": beta})
        self.nu = nu

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                state = self.state[p]
                if not state:
                    state["average"] = torch.zeros_like(p)
                state["average"].mul_(group["beta"]).add_(p.grad, alpha=1 - group["beta"])
                p.sub_(group["lr"] * (self.nu * state["average"] + (1 - self.nu) * p.grad))


torch.manual_seed(9)
x = torch.randn(192, 6)
loader = DataLoader(TensorDataset(x, x[:, :2].sin().sum(1, keepdim=True)), 24, shuffle=True)
model = nn.Sequential(nn.Linear(6, 24), nn.Tanh(), nn.Linear(24, 1))
log_variance = torch.zeros(1, device="cuda", requires_grad=True)
parameters = [*model.parameters(), log_variance]
optimizer = QuasiHyperbolic(parameters, lr=0.2)
model.to("cuda")

for epoch in range(3):
    for inputs, targets in loader:
        error = (model(inputs.to("cuda")) - targets.to("cuda")).square().mean()
        loss = (error * torch.exp(-log_variance) + log_variance).sum()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        last = error.item()
    print(f"epoch {epoch} error {last:.6f}")
torch.save(model.state_dict(), "model.pt")

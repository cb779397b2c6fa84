"""Several models, accumulation, schedulers and what else a step does."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import samestep as ss
from benchmarks.patterns.kit import BATCHES, fit, loader, net, pattern, setup, train


@pattern
def gan(backend):
    g, g_optimizer = setup(backend, nn.Linear(5, 5))
    (d, d_optimizer), log = setup(backend, nn.Linear(5, 1)), []
    for x, _ in backend.batches(loader()):
        fake = g(x.flip(1))
        d_loss = train(d_optimizer, (F.softplus(-d(x)) + F.softplus(d(fake.detach()))).mean())
        g_loss = train(g_optimizer, F.softplus(-d(fake)).mean())
        log.append((d_loss.item(), g_loss.item()))
    return g, d, log


@pattern
def gan_with_the_generator_first(backend):
    g, g_optimizer = setup(backend, nn.Linear(5, 5))
    d, d_optimizer = setup(backend, nn.Linear(5, 1))
    for _ in range(2):
        for x, _ in backend.batches(loader()):
            train(g_optimizer, F.softplus(-d(fake := g(x.flip(1)))).mean())
            train(d_optimizer, (F.softplus(-d(x)) + F.softplus(d(fake.detach()))).mean())
    return g, d


@pattern
def critic_steps_more_often(backend):
    g, g_optimizer = setup(backend, nn.Linear(5, 5))
    d, d_optimizer = setup(backend, nn.Linear(5, 1))
    for i, (x, _) in enumerate(backend.batches(loader())):
        train(d_optimizer, (d(g(x).detach()) - d(x)).mean())
        if i % 3 == 0:
            train(g_optimizer, -d(g(x)).mean())  # refused


@pattern
def teacher_moved_to_the_device(backend):
    teacher = net(nn.BatchNorm1d(8)).to(backend.device).eval()
    student, optimizer = setup(backend)
    for x, _ in backend.batches(loader()):
        with torch.no_grad():
            target = teacher(x)
        train(optimizer, F.mse_loss(student(x), target))
    return student


@pattern
def teacher_that_follows(backend):
    teacher = backend.prepare(copy.deepcopy(model := net())).requires_grad_(False)
    student, optimizer = setup(backend, model, ss.SGD)
    for x, _ in backend.batches(loader()):
        train(optimizer, F.mse_loss(student(x), teacher(x.flip(0))))
        with torch.no_grad():
            for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
                old.mul_(0.9).add_(new, alpha=0.1)
    return student, teacher


@pattern
def averages_in_a_dict(backend):
    model, optimizer = setup(backend)
    averages = {"bias": torch.zeros(8).to(backend.device)}
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y)
        averages["bias"].mul_(0.9).add_(model[0].bias.detach())  # refused


@pattern
def library_ema(backend):
    model, optimizer = setup(backend)
    ema = ss.EMA(model, 0.5)
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y)
        ema.update()
    return model, ema


@pattern
def class_weights(backend):
    model, optimizer = setup(backend)
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 4.0]).to(backend.device))
    for x, y in backend.batches(loader()):
        train(optimizer, criterion(model(x), y))
    return model


@pattern
def parts_of_a_container(backend):
    encoder, head = backend.prepare(nn.ModuleList([net(nn.BatchNorm1d(8)), nn.Linear(3, 3)]))
    optimizer = ss.SGD([*encoder.parameters(), *head.parameters()], 0.1, backend=backend)
    for x, y in backend.batches(loader()):
        train(optimizer, F.cross_entropy(head(encoder(x)), y))
    return encoder, head


@pattern
def loose_parameter(backend):
    model, scale = backend.prepare(net()), nn.Parameter(torch.ones(3).to(backend.device))
    optimizer = ss.SGD([*model.parameters(), scale], 0.1, momentum=0.9, backend=backend)
    for x, y in backend.batches(loader()):
        train(optimizer, F.cross_entropy(model(x) * scale, y))
    return model


@pattern
def hidden_state_between_batches(backend):
    model, optimizer = setup(backend, nn.Linear(10, 5))
    hidden = torch.zeros(4, 5).to(backend.device)
    for x, _ in backend.batches(loader()):
        hidden = model(torch.cat([x, hidden.detach()], 1)).tanh()  # refused
        train(optimizer, hidden.square().mean())


@pattern
def ported_optimizer(backend):
    model, optimizer = setup(backend, cls=ss.port(torch.optim.NAdam))
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, BATCHES)
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y)
        scheduler.step()
    return model


@pattern
def torch_optimizer(backend):
    model = backend.prepare(net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y)  # refused


def accumulate(backend, period, epochs=1, cls=ss.AdamW, **options):
    (model, optimizer), losses, count = setup(backend, cls=cls, **options), [], 0
    for _ in range(epochs):
        for x, y in backend.batches(loader()):
            loss = F.cross_entropy(model(x), y) / period
            loss.backward()
            if (count := count + 1) % period == 0:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.detach())
    return model, torch.stack(losses).tolist()


@pattern
def accumulation(backend):
    return accumulate(backend, 3, accumulation_steps=3, max_grad_norm=0.1)


@pattern
def accumulation_across_epochs(backend):
    return accumulate(backend, 4, epochs=3, accumulation_steps=4)


@pattern
def accumulation_in_two_epochs(backend):
    return accumulate(backend, 2, epochs=2, accumulation_steps=2)


@pattern
def accumulation_by_a_port(backend):
    return accumulate(backend, 2, cls=ss.port(torch.optim.AdamW), accumulation_steps=2)


@pattern
def undeclared_accumulation(backend):
    accumulate(backend, 3)  # refused


@pattern
def accumulation_at_another_period(backend):
    accumulate(backend, 3, accumulation_steps=2)  # refused


@pattern
def accumulation_and_a_scheduler(backend):
    (model, optimizer), total = setup(backend, accumulation_steps=2), 0.0
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.7)
    for i, (x, y) in enumerate(backend.batches(loader())):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if i % 2:
            optimizer.step()
            model.zero_grad()
        scheduler.step()
        total += loss.item()
    return model, total


@pattern
def clipping_only_when_due(backend):
    model, optimizer = setup(backend, accumulation_steps=2)
    for i, (x, y) in enumerate(backend.batches(loader())):
        F.cross_entropy(model(x), y).backward()
        if i % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # refused
            optimizer.step()
            optimizer.zero_grad()


@pattern
def micro_batches(backend):
    model, optimizer = setup(backend, accumulation_steps=2)
    for x, y in backend.batches(loader()):
        for part, labels in zip(x.chunk(2), y.chunk(2), strict=True):
            F.cross_entropy(model(part), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pattern
def forgets_zero_grad(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader()):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()  # refused


@pattern
def scheduler_by_epoch(backend):
    model, optimizer = setup(backend)
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        for x, y in backend.batches(loader(8)):
            fit(model, optimizer, x, y)
        scheduler.step()
    return model


@pattern
def scheduler_by_batch(backend):
    (model, optimizer), log = setup(backend), []
    phases = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    scheduler = lr_scheduler.SequentialLR(optimizer, phases, [3])
    for _ in range(2):
        for x, y in backend.batches(loader()):
            loss = fit(model, optimizer, x, y)
            scheduler.step()
            log.append((loss.item(), scheduler.get_last_lr()[0]))
    return model, log


@pattern
def scheduler_after_the_read(backend):
    model, optimizer = setup(backend)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.7)
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y).item()
        scheduler.step()  # refused


@pattern
def one_cycle(backend):
    model, optimizer = setup(backend)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, BATCHES)
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y)
        scheduler.step()  # refused


@pattern
def one_cycle_ported(backend):
    model, optimizer = setup(backend)
    scheduler = ss.port_scheduler(lr_scheduler.OneCycleLR(optimizer, 0.1, BATCHES), BATCHES)
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y)
        scheduler.step()
    return model


@pattern
def rate_set_by_hand(backend):
    model, optimizer = setup(backend)
    for i, (x, y) in enumerate(backend.batches(loader())):
        optimizer.param_groups[0]["lr"] = 0.01 * (i + 1)
        fit(model, optimizer, x, y)  # refused


@pattern
def annealed_weight(backend):
    model, optimizer = setup(backend)
    for i, (x, y) in enumerate(backend.batches(loader())):
        output = model(x)
        train(optimizer, F.cross_entropy(output, y) + i / 9 * output.square().mean())  # refused


@pattern
def mixup(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader()):
        share = random.betavariate(1, 1)
        fit(model, optimizer, share * x + (1 - share) * x.flip(0), y)  # refused


@pattern
def skips_some_batches(backend):
    model, optimizer = setup(backend)
    for i, (x, y) in enumerate(backend.batches(loader())):
        if i != 2:
            fit(model, optimizer, x.abs(), y)  # refused


@pattern
def adversarial_examples(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader()):
        x.requires_grad_()
        (grad,) = torch.autograd.grad(F.cross_entropy(model(x), y), x)
        fit(model, optimizer, x.detach() + 0.1 * grad.sign(), y)
    return model


@pattern
def clips_the_weights(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader()):
        fit(model, optimizer, x, y)
        with torch.no_grad():
            for param in model.parameters():
                param.clamp_(-0.3, 0.3)
    return model


@pattern
def gradient_checkpointing(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader()):
        hidden = checkpoint(model[0], x, use_reentrant=False)
        output = checkpoint(model[1:], hidden, use_reentrant=True)
        optimizer.zero_grad()
        F.cross_entropy(output, y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


@pattern
def vmap_of_a_closure(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader()):
        mean = x.mean(0)
        output = model(torch.vmap(lambda row: row - mean)(x))  # noqa: B023
        train(optimizer, F.cross_entropy(output, y))
    return model


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pattern
def custom_function(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader()):
        train(optimizer, F.cross_entropy(Reversal.apply(model(x)), y))
    return model


@pattern
def portable_dropout(backend):
    backend.seed(0, portable=True)
    (model, optimizer), losses = setup(backend, net(nn.Dropout(0.5))), []
    for x, y in backend.batches(loader()):
        losses.append(fit(model, optimizer, x, y).item())
    return model, losses


class Reads(nn.Module):
    def forward(self, x):
        return x / x.abs().max().item()  # refused


@pattern
def item_in_the_model(backend):
    model = backend.prepare(net(Reads())).eval()
    with torch.no_grad():
        for x, _ in backend.batches(loader()):
            model(x)  # refused


@pattern
def boolean_index(backend):
    model, optimizer = setup(backend)
    for x, y in backend.batches(loader()):
        train(optimizer, model(x)[y >= 0].square().mean())  # refused

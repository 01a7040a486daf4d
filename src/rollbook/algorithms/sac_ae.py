"""SAC from pixels with an autoencoder (Yarats et al. 2021).

The critic's encoder also learns to reconstruct its images. The actor borrows its convolutions, and
never trains them.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import gymnasium
import jax.numpy as jnp
import numpy as np

from rollbook.algorithms import sac
from rollbook.algorithms.adam import Adam, Fit
from rollbook.algorithms.fitting import Statistics
from rollbook.algorithms.launching import compiled
from rollbook.algorithms.off_policy import OffPolicy
from rollbook.algorithms.updates import Sample, Update
from rollbook.errors import InputError
from rollbook.networks.cnn import decoder
from rollbook.networks.encoder import Features, pixels
from rollbook.networks.layers import Draw, Layers
from rollbook.networks.layout import Layout, Params
from rollbook.networks.mlp import orthogonal
from rollbook.settings import Settings

LATENT_PENALTY, DECODER_DECAY = 1e-6, 1e-7
LEVELS = 32  # Images are reconstructed to 5 bits.


class Nets(NamedTuple):
    sac: sac.Nets
    decoder: Any
    adam: Any  # Of the encoder and the decoder together.


def reconstruction_target(image: Any) -> Any:
    """The middle of each pixel's level, around 0."""
    return (jnp.floor(image * (255 / 256 * LEVELS) + 1e-4) + 0.5) / LEVELS - 0.5


@dataclass(frozen=True)
class SACAE(sac.SAC):
    tau: float
    encoder_tau: float

    @cached_property
    def actor_layout(self) -> Layout:
        return Layout(tuple(each for each in self.network.layout.shapes if ".conv" not in each[0]))

    @cached_property
    def encoder_layout(self) -> Layout:
        """The start of the critic's."""
        return Layout.of(self.critic.torso.shapes)

    @cached_property
    def decoder_layout(self) -> Layout:
        params = self._first_decoder(np.zeros)
        return Layout.of({name: array.shape for name, array in params.items()})

    @property
    def taus(self) -> Any:
        in_encoder = jnp.arange(self.critic.layout.size) < self.encoder_layout.size
        return jnp.where(in_encoder, self.encoder_tau, self.tau)

    def alpha_optimiser(self, adam: Adam) -> Adam:
        """The paper tunes the temperature at 1e-4, beside 1e-3 for the networks."""
        return replace(adam, learning_rate=adam.learning_rate / 10, b1=0.5)

    def init(self, rng: np.random.Generator) -> Nets:
        adam = Fit.of(
            np.zeros(self.encoder_layout.size + self.decoder_layout.size, np.float32)
        ).adam
        return Nets(
            super().init(rng),
            self.decoder_layout.pack(self._first_decoder(partial(orthogonal, rng))),
            adam,
        )

    @compiled
    def policy_weights(self, nets: Nets) -> Any:
        borrowed = self.critic.layout.unpack(nets.sac.critic.fit.weights)
        own = self.actor_layout.unpack(nets.sac.actor.weights)
        return self.network.layout.pack(borrowed | own, jnp)

    def step(self, nets: Nets, sample: Sample, update: Update) -> tuple[Nets, Statistics]:
        inner, statistics = super().step(nets.sac, sample, update)
        critic, split = inner.critic.fit, self.encoder_layout.size
        both = Fit(jnp.concatenate([critic.weights[:split], nets.decoder]), nets.adam)
        layout = Layout(self.encoder_layout.shapes + self.decoder_layout.shapes)
        both, error = update.descend(lambda p: self.loss(p, sample.features), layout, both)
        critic = critic._replace(weights=critic.weights.at[:split].set(both.weights[:split]))
        inner = inner._replace(critic=inner.critic._replace(fit=critic))
        statistics["reconstruction_loss"] = error
        return Nets(inner, both.weights[split:], both.adam), statistics

    def loss(self, params: Params, features: Features) -> tuple[Any, Any]:
        """The regularised autoencoder's loss, and its part that is squared error."""
        errors, penalties = [], []
        for cnn, image in zip(self.critic.torso.cnns, features.images, strict=True):
            latent = cnn(params, image, jnp)
            drawn = decoder(Layers(f"{cnn.name}.decoder", params, jnp), latent, cnn.planes)
            errors.append(
                ((drawn - reconstruction_target(pixels(image, cnn.scale, jnp))) ** 2).mean()
            )
            penalties.append(LATENT_PENALTY * (latent**2).sum(axis=1).mean() / 2)
        decay = sum((params[name] ** 2).sum() for name, _ in self.decoder_layout.shapes)
        return sum(errors) + sum(penalties) + DECODER_DECAY * decay / 2, sum(errors)

    def _first_decoder(self, draw: Draw) -> Params:
        params: Params = {}
        for cnn in self.critic.torso.cnns:
            decoder(
                Layers(f"{cnn.name}.decoder", params, np, draw), np.zeros((1, cnn.size)), cnn.planes
            )
        return params


def create(
    settings: Settings, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
) -> OffPolicy:
    if settings.network != "autoencoder":
        raise InputError(f"network={settings.network} cannot take effect: sac-ae has its own")
    return sac.create(settings, observations, actions, SACAE)

"""A vector env on MJX, which has none of its own. It gives JAX arrays."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from gymnasium.vector.utils import batch_space
from mujoco import mjx

MODEL = """
<mujoco>
  <worldbody><body>
    <joint name="hinge" axis="0 1 0"/>
    <geom type="capsule" size=".02" fromto="0 0 0 0 0 -.5" contype="0" conaffinity="0"/>
  </body></worldbody>
  <actuator><motor joint="hinge"/></actuator>
</mujoco>
"""


class Pendulums(gym.vector.VectorEnv):
    def __init__(self, rows):
        self.num_envs, self.metadata = rows, {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.single_action_space = gym.spaces.Box(-1, 1, (1,))
        self.observation_space = batch_space(self.single_observation_space, rows)
        self.action_space = batch_space(self.single_action_space, rows)
        model = mjx.put_model(mujoco.MjModel.from_xml_string(MODEL))
        blank = mjx.make_data(model)

        def advance(state, torque):
            data = mjx.step(model, blank.replace(qpos=state[:1], qvel=state[1:], ctrl=torque))
            return jnp.concatenate([data.qpos, data.qvel])

        self._advance = jax.jit(jax.vmap(advance))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self._draw(), jnp.zeros(self.num_envs, int)
        self._advance(self.state, jnp.zeros((self.num_envs, 1)))  # which compiles it
        return self.state, {}

    def step(self, actions):
        is_over = self.steps >= 10
        self.state = jnp.where(is_over[:, None], self._draw(), self._advance(self.state, actions))
        self.steps = jnp.where(is_over, 0, self.steps + 1)
        rewards = jnp.where(is_over, 0.0, -jnp.cos(self.state[:, 0]))
        return self.state, rewards, jnp.zeros_like(is_over), self.steps >= 10, {"age": self.steps}

    def _draw(self):
        return jnp.asarray(self.np_random.uniform(-1, 1, (self.num_envs, 2)))

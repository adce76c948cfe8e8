"""A base class for CARLA tasks."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym

from envpool_mgr import ConfigError, Endpoint
from envpool_mgr._for_adapters import confine_own, is_connection_error
from envpool_mgr.extend import current_deadlines
from envpool_mgr_adapters.carla._client import connect, load_carla, traffic_manager_port
from envpool_mgr_adapters.carla._sensors import Mounted, Sensor

# What a client can leave behind, in the order in which it must go.
_SPAWNED = ("controller.*", "sensor.*", "walker.*", "vehicle.*")
_FIRST_READING_SECONDS = 0.25
_GOODBYE_SECONDS = 2.0


class CarlaEnv(gym.Env[Any, Any], abc.ABC):
    """Drives one vehicle in synchronous mode. Subclasses give observation, action and reward.

    Set the two spaces, and write `observe`, `control` and `reward`. The env assumes that it has the
    server to itself: each `reset` removes every vehicle, walker and sensor in the world. The seed
    fixes the start, the traffic and the traffic manager. The client takes its time-outs from the
    wrapper. You may also override `is_terminated`, `spawn_points` and `on_reset`.

    Args:
        endpoint: The server.
        town: The map, such as `"Town04"`. It is loaded only if it is not the current one,
            since each load leaks.
        vehicle: A blueprint id or pattern. The first match by name is taken.
        sensors: The ego vehicle's sensors, by the names that they have in `readings`.
        traffic: How many other vehicles the traffic manager drives, if there is room.
        delta_seconds: Simulated time of one tick.
        ticks_per_step: How many ticks each action lasts.
        settle_ticks: Ticks before an episode begins, in which the vehicles land.
        max_steps: After so many steps the episode is truncated.

    Attributes:
        client, world, map, ego: CARLA's own objects. `ego` is new in each episode.
        traffic_manager: None without traffic.
        readings: For each sensor its reading of the current frame. For an event sensor, a DVS
            camera, or one with a `sensor_tick`, a list of those that have arrived since the last
            step. CARLA sends those on their own connections, so one can come a step late.
        frame: The current frame, which is also `info["frame"]`.
    """

    # ResilientEnv reads this, and reports a step whose frame does not advance as stalled.
    envpool_tick = "frame"

    def __init__(
        self,
        endpoint: Endpoint | str,
        *,
        town: str | None = None,
        vehicle: str = "vehicle.lincoln.mkz*",
        sensors: Mapping[str, Sensor] | None = None,
        traffic: int = 0,
        delta_seconds: float = 0.05,
        ticks_per_step: int = 1,
        settle_ticks: int = 10,
        max_steps: int | None = 1000,
    ) -> None:
        if not 0 < delta_seconds <= 0.1:
            raise ConfigError(
                f"delta_seconds must be above 0, and at most 0.1 for sound physics; got "
                f"{delta_seconds!r}. For longer steps raise ticks_per_step."
            )
        for option, value, least in (
            ("traffic", traffic, 0),
            ("ticks_per_step", ticks_per_step, 1),
            ("settle_ticks", settle_ticks, 1),
        ):
            if not isinstance(value, int) or value < least:
                raise ConfigError(f"{option} must be a whole number from {least}; got {value!r}.")
        self._carla = load_carla()
        self._endpoint = Endpoint.parse(endpoint)
        self._deadlines = current_deadlines()
        self._sensors = dict(sensors or {})
        self._traffic = traffic
        self._ticks_per_step, self._settle_ticks = ticks_per_step, settle_ticks
        self._max_steps = max_steps
        self._mounted: dict[str, Mounted] = {}
        self._steps = 0
        # A call of ours has failed, or we have closed. Each further call could take a time-out.
        self._cut_off = False
        self.ego: Any = None
        self.readings: dict[str, Any] = {}
        self.frame = 0

        self.client = connect(self._endpoint)
        self.world = self.client.get_world()
        self._timeout = self._deadlines.reset_timeout
        self.map = self.world.get_map()
        if town is not None and self.map.name.rpartition("/")[2] != town.rpartition("/")[2]:
            self._load(town)
        self._blueprints = self.world.get_blueprint_library()
        self._ego_blueprint = self._vehicles(vehicle)[0]
        self._ego_blueprint.set_attribute("role_name", "hero")
        self._set_synchronous(delta_seconds)
        self.traffic_manager: Any = None
        if traffic:
            port = traffic_manager_port(self._endpoint)
            self.traffic_manager = self.client.get_trafficmanager(port)
            confine_own(port)  # it takes orders on every interface, and only this env has any
            self.traffic_manager.set_synchronous_mode(True)

    @abc.abstractmethod
    def observe(self) -> Any:
        """The observation of the current frame."""

    @abc.abstractmethod
    def control(self, action: Any) -> Any:
        """The `carla.VehicleControl` for an action."""

    @abc.abstractmethod
    def reward(self, action: Any) -> float:
        """The reward for the step that has just been taken."""

    def is_terminated(self) -> bool:
        """Whether the task has ended, as by a collision. By default it never does."""
        return False

    def spawn_points(self, options: dict[str, Any]) -> list[Any]:
        """Where the ego vehicle may start, in order of choice. By default the map's, shuffled."""
        return self._shuffled(self.map.get_spawn_points())

    def on_reset(self, options: dict[str, Any]) -> None:
        """Called when a new episode's world stands, before its first `observe`."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        points = self.spawn_points(options or {})
        with self._talking(self._deadlines.reset_timeout):
            self._clear()
            start = self._spawn_ego(points)
            self._mount_sensors()
            # That took a number of ticks that varies, so the episode proper begins here.
            self.ego.set_transform(start)
            self.ego.set_target_velocity(self._carla.Vector3D())
            self.ego.set_target_angular_velocity(self._carla.Vector3D())
            self.world.reset_all_traffic_lights()
            self._spawn_traffic(start)
            self._advance(self._settle_ticks)
        self._steps = 0
        self.on_reset(options or {})
        return self.observe(), {"frame": self.frame}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self.ego is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        control = self.control(action)
        with self._talking(self._deadlines.step_timeout):
            self.ego.apply_control(control)
            self._advance(self._ticks_per_step)
        self._steps += 1
        observation, reward = self.observe(), self.reward(action)
        truncated = self._max_steps is not None and self._steps >= self._max_steps
        return observation, reward, bool(self.is_terminated()), truncated, {"frame": self.frame}

    def close(self) -> None:
        """Leaves a healthy server empty and asynchronous, and a failed one alone."""
        # On a dead server each destroy takes a whole time-out, and shut_down aborts the process.
        if not self._cut_off:
            with contextlib.suppress(RuntimeError), self._talking(_GOODBYE_SECONDS):
                self.world.get_settings()
        if not self._cut_off:
            with self._talking(self._deadlines.step_timeout):
                self._clear()
                if self.traffic_manager is not None:
                    self.traffic_manager.shut_down()
                self._set_synchronous(None)
        self._cut_off = True

    @contextlib.contextmanager
    def _talking(self, timeout: float) -> Iterator[None]:
        if timeout != self._timeout:
            self._timeout = timeout
            self.client.set_timeout(timeout)
        self._cut_off = True
        try:
            yield
        except Exception as error:
            self._cut_off = is_connection_error(error)
            raise
        self._cut_off = False

    def _load(self, town: str) -> None:
        known = sorted(name.rpartition("/")[2] for name in self.client.get_available_maps())
        if town.rpartition("/")[2] not in known:
            raise ConfigError(f"town must be one of {', '.join(known)}; got {town!r}.")
        self.world = self.client.load_world(town)
        self.map = self.world.get_map()

    def _vehicles(self, pattern: str) -> list[Any]:
        found = sorted(self._blueprints.filter(pattern), key=lambda blueprint: blueprint.id)
        if not found:
            known = ", ".join(sorted(b.id for b in self._blueprints.filter("vehicle.*")))
            raise ConfigError(f"vehicle must match one of {known}; got {pattern!r}.")
        return found

    def _set_synchronous(self, delta_seconds: float | None) -> None:
        settings = self.world.get_settings()
        settings.synchronous_mode = delta_seconds is not None
        settings.fixed_delta_seconds = delta_seconds
        self.world.apply_settings(settings)

    def _clear(self) -> None:
        for mounted in self._mounted.values():
            mounted.actor.stop()
            mounted.actor.destroy()
        self._mounted, self.ego = {}, None
        # Until its first tick a new client sees no actors, such as those of a client that died.
        self._tick()
        actors = self.world.get_actors()
        destroy = self._carla.command.DestroyActor
        self.client.apply_batch_sync([destroy(a.id) for p in _SPAWNED for a in actors.filter(p)])
        self._tick()

    def _spawn_ego(self, points: list[Any]) -> Any:
        for point in points:
            self.ego = self.world.try_spawn_actor(self._ego_blueprint, point)
            if self.ego is not None:
                return point
        raise ConfigError(f"The ego vehicle fits none of the {len(points)} spawn points.")

    def _mount_sensors(self) -> None:
        for name, sensor in self._sensors.items():
            self._mounted[name] = Mounted(sensor, self.world, self._blueprints, self.ego)
        # listen() returns before the server knows of it, so the first frames can be lost.
        silent = [name for name, mounted in self._mounted.items() if mounted.every_tick]
        patience = _FIRST_READING_SECONDS
        while silent:
            if patience > 2 * self._timeout:
                raise TimeoutError(f"the sensors {silent} have never sent anything")
            self._tick()
            silent = [
                n for n in silent if self._mounted[n].reading_of(self.frame, patience) is None
            ]
            patience *= 2

    def _spawn_traffic(self, start: Any) -> None:
        if self.traffic_manager is None:
            return
        command, blueprints = self._carla.command, self._vehicles("vehicle.*")
        self.traffic_manager.set_random_device_seed(int(self.np_random.integers(2**31)))
        autopilot = command.SetAutopilot(command.FutureActor, True, self.traffic_manager.get_port())
        free = [p for p in self.map.get_spawn_points() if p.location.distance(start.location) > 5]
        batch = [
            command.SpawnActor(blueprints[self.np_random.integers(len(blueprints))], point)
            for point in self._shuffled(free)[: self._traffic]
        ]
        self.client.apply_batch_sync([spawn.then(autopilot) for spawn in batch])

    def _advance(self, ticks: int) -> None:
        for _ in range(ticks):
            self._tick()
        readings = {}
        for name, mounted in self._mounted.items():
            if not mounted.every_tick:
                readings[name] = mounted.readings_until(self.frame)
            elif (reading := mounted.reading_of(self.frame, self._timeout)) is not None:
                readings[name] = reading
            else:
                raise TimeoutError(f"the sensor {name!r} sent nothing for frame {self.frame}")
        self.readings = readings

    def _tick(self) -> None:
        # Never tried again: a tick that timed out still runs if the server wakes up.
        self.frame = self.world.tick(self._timeout)

    def _shuffled(self, items: list[Any]) -> list[Any]:
        return [items[index] for index in self.np_random.permutation(len(items))]

"""Lane keeping in CARLA, as a task on `CarlaEnv`. carla_training.py trains on it."""

import math

import numpy as np
from gymnasium import spaces

from envpool_mgr_adapters.carla import CarlaEnv, Sensor

# Throttle, steer and brake: four throttles by seven angles, and a full stop.
ACTIONS = [
    *(
        (throttle, steer, 0.0)
        for throttle in (0.0, 0.3, 0.6, 1.0)
        for steer in (-0.3, -0.1, -0.03, 0.0, 0.03, 0.1, 0.3)
    ),
    (0.0, 0.0, 1.0),
]
AHEAD = (2, 4, 6, 9, 12, 16, 20, 25)
CELLS, CELL_METRES = 16, 2.0
TARGET_SPEED = 8.0


class LaneKeeping(CarlaEnv):
    """Sees 22 numbers and two maps from above, of the lane ahead and of other vehicles."""

    observation_space = spaces.Dict(
        state=spaces.Box(-np.inf, np.inf, (22,), np.float32),
        lane=spaces.Box(0, 1, (CELLS, CELLS, 1), np.float64),
        vehicles=spaces.Box(0, 1, (CELLS, CELLS, 1), np.float64),
    )
    action_space = spaces.Discrete(len(ACTIONS))

    def __init__(self, endpoint, **options):
        sensors = {"collisions": Sensor("sensor.other.collision")}
        usual = {"sensors": sensors, "ticks_per_step": 2, "max_steps": 100}
        super().__init__(endpoint, **{**usual, **options})

    def control(self, action):
        import carla  # here, so that the trainer's own process never loads it

        return carla.VehicleControl(*ACTIONS[action])

    def observe(self):
        pose, control = self.ego.get_transform(), self.ego.get_control()
        centre = self.map.get_waypoint(pose.location)
        self.offset = relative(pose.location, centre.transform)[1] / (centre.lane_width / 2)
        self.heading = math.radians(pose.rotation.yaw - centre.transform.rotation.yaw)
        self.speed = self.ego.get_velocity().length()
        ahead = [(centre.next(metres) or [centre])[0].transform.location for metres in AHEAD]
        lane = [relative(point, pose) for point in ahead]
        others = [v for v in self.world.get_actors().filter("vehicle.*") if v.id != self.ego.id]
        own = [self.offset, math.sin(self.heading), self.speed / TARGET_SPEED]
        pedals = [control.throttle, control.steer, control.brake]
        return {
            "state": np.array([*own, *pedals, *np.ravel(lane) / AHEAD[-1]], np.float32),
            "lane": occupancy(lane),
            "vehicles": occupancy(relative(other.get_location(), pose) for other in others),
        }

    def reward(self, action):
        if self.is_terminated():
            return -5.0
        progress = min(self.speed * math.cos(self.heading) / TARGET_SPEED, 1.0)
        return progress * (1 - abs(self.offset))

    def is_terminated(self):
        return abs(self.offset) > 1 or bool(self.readings["collisions"])


def relative(location, pose):
    """How far `location` is ahead of `pose`, and to its right."""
    dx, dy = location.x - pose.location.x, location.y - pose.location.y
    yaw = math.radians(pose.rotation.yaw)
    return dx * math.cos(yaw) + dy * math.sin(yaw), dy * math.cos(yaw) - dx * math.sin(yaw)


def occupancy(points):
    grid = np.zeros((CELLS, CELLS, 1))
    for ahead, right in points:
        row, column = int(ahead // CELL_METRES) + 2, int(right // CELL_METRES) + CELLS // 2
        if 0 <= row < CELLS and 0 <= column < CELLS:
            grid[row, column] = 1.0
    return grid

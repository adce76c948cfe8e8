"""The stand-in's one map, a straight lane between two walls, and its blueprints."""

from __future__ import annotations

from typing import Any

TOWNS = ("Town01", "Town02", "Town03", "Town04", "Town05", "Town10HD", "Town10HD_Opt")
LENGTH = 1000.0
LANE_WIDTH = 3.5
# CARLA mirrors OpenDRIVE's y axis.
LANE_CENTRE = LANE_WIDTH / 2
WALL_DISTANCE = 5.0
SPAWN_POINTS = [[[float(x), LANE_CENTRE, 0.3], [0.0, 0.0, 0.0]] for x in range(20, 620, 30)]

_FLAT = 'a="0" b="0" c="0" d="0"'
_MARK = '<roadMark sOffset="0" type="solid" color="white" width="0.15"/>'
OPENDRIVE = f"""<?xml version="1.0"?>
<OpenDRIVE>
<header revMajor="1" revMinor="4"><geoReference>+lat_0=0 +lon_0=0</geoReference></header>
<road id="1" length="{LENGTH}" junction="-1">
<link/>
<planView><geometry s="0" x="0" y="0" hdg="0" length="{LENGTH}"><line/></geometry></planView>
<elevationProfile><elevation s="0" {_FLAT}/></elevationProfile>
<lanes><laneOffset s="0" {_FLAT}/><laneSection s="0">
<center><lane id="0" type="none">{_MARK}</lane></center>
<right><lane id="-1" type="driving">
<width sOffset="0" a="{LANE_WIDTH}" b="0" c="0" d="0"/>{_MARK}
</lane></right>
</laneSection></lanes>
</road>
</OpenDRIVE>"""

_INT, _FLOAT, _TEXT, _COLOUR = 2, 3, 4, 5
_ROLE = ("role_name", _TEXT, "default")
_VEHICLE = [
    _ROLE,
    ("color", _COLOUR, "200,20,20"),
    ("number_of_wheels", _INT, "4"),
    ("base_type", _TEXT, "car"),
]
_CAMERA = [
    _ROLE,
    ("image_size_x", _INT, "800"),
    ("image_size_y", _INT, "600"),
    ("fov", _FLOAT, "90"),
    ("sensor_tick", _FLOAT, "0"),
]
# The kind of payload that each camera sends.
CAMERAS = {
    "sensor.camera.rgb": 13,
    "sensor.camera.depth": 1,
    "sensor.camera.semantic_segmentation": 14,
}
COLLISION = "sensor.other.collision"
DVS = "sensor.camera.dvs"
BLUEPRINTS = {
    **dict.fromkeys(
        ("vehicle.audi.tt", "vehicle.lincoln.mkz_2020", "vehicle.tesla.model3"), _VEHICLE
    ),
    **dict.fromkeys(CAMERAS, _CAMERA),
    DVS: _CAMERA,  # it never has an event
    **dict.fromkeys((COLLISION, "sensor.other.lane_invasion"), [_ROLE]),  # noqa: RUF024
}


def definitions(shift: int) -> list[Any]:
    """The blueprint library. `shift` is added to each type's number, which differs by release."""
    return [
        [
            uid,
            name,
            name.replace(".", ","),
            [[key, kind + shift, value, [value], True, False] for key, kind, value in attributes],
        ]
        for uid, (name, attributes) in enumerate(BLUEPRINTS.items(), 1)
    ]

"""Small files in the layouts of public data sets. Each writer returns further keys, and the inputs and the targets."""

import h5py
import numpy as np

RANDOM = np.random.default_rng(2)


def noise(*shape):
    return RANDOM.normal(1, 2, size=shape).astype("f4")


def frames_to_pairs(fields, history=1, lead=1, static=None):
    """From [trajectory, time, channel, ...], and [trajectory, channel, ...]."""
    inputs, targets = [], []
    for number, frames in enumerate(fields):
        for first in range(len(frames) - history - lead + 1):
            inputs.append(
                np.concatenate([*frames[first : first + history], *([] if static is None else [static[number]])])
            )
            targets.append(frames[first + history - 1 + lead])
    return np.array(inputs), np.array(targets)


def write_pairs(path, inputs, targets):
    with h5py.File(path, "w") as file:
        for name, values in (("inputs", inputs), ("targets", targets)):
            file[name] = values
            file[name].attrs["_FillValue"] = np.nan
    return path


def network_keys(inputs, targets):
    keys = {"run.device": "cpu", "run.threads": 1, "model.family": "network", "model.loss": "mse"}
    keys |= {"train.steps": 4, "train.batch_size": 5, "optimizer.learning_rate": 0.03}
    if targets.ndim == 4:
        layer = {"type": "conv2d", "channels": targets.shape[1], "kernel": 3, "padding": 1}
    else:
        layer = {"type": "linear", "features": targets.shape[-1]}
    if inputs.ndim > targets.ndim:
        keys["layer.flat.type"] = "flatten"
    return keys | {f"layer.out.{key}": value for key, value in layer.items()}


def the_well(folder):
    moving, static = [], []
    for number, (count, steps) in enumerate([(2, 7), (1, 6)]):
        scalar, vector, tensor = (noise(count, steps, 4, 6, *[2] * order) for order in range(3))
        speed, stripes = noise(count, 4, 6), noise(4, 1)
        with h5py.File(folder / f"{number}.hdf5", "w") as file:
            file["dimensions/time"], file["scalars/Re"] = np.arange(steps), 100.0
            for name, values, by_sample, by_time in [
                ("t0_fields/density", scalar, True, True),
                ("t0_fields/speed", speed, True, False),
                ("t0_fields/stripes", stripes, False, False),
                ("t1_fields/velocity", vector, True, True),
                ("t2_fields/stress", tensor, True, True),
            ]:
                file[name] = values
                file[name].attrs.update(sample_varying=by_sample, time_varying=by_time)
        parts = [part.reshape(count, steps, 4, 6, -1) for part in (scalar, vector, tensor)]
        moving += list(np.moveaxis(np.concatenate(parts, -1), -1, 2))
        static += [np.stack([own, np.broadcast_to(stripes, own.shape)]) for own in speed]
    return {"data.history": 4}, *frames_to_pairs(moving, 4, 1, static)


def pdebench_tensor(folder):
    with h5py.File(folder / "burgers.hdf5", "w") as file:
        file["tensor"], file["x-coordinate"], file["t-coordinate"] = noise(3, 5, 8), np.arange(8), np.arange(6)
        return {}, *frames_to_pairs(file["tensor"][...][:, :, None])


def pdebench_darcy(folder):
    with h5py.File(folder / "darcy.hdf5", "w") as file:
        file["nu"], file["tensor"] = noise(7, 4, 4), noise(7, 1, 4, 4)
        file["x-coordinate"] = file["y-coordinate"] = np.arange(4)
        return {}, file["nu"][...][:, None], file["tensor"][...]


def pdebench_fields(folder):
    fields = noise(2, 6, 4, 4, 5)
    with h5py.File(folder / "cfd.hdf5", "w") as file:
        for channel, name in enumerate(["Vx", "Vy", "density", "pressure"]):
            file[name] = fields[:, :, channel]
        file["x-coordinate"], file["y-coordinate"], file["t-coordinate"] = np.arange(4), np.arange(5), np.arange(7)
    return {"data.history": 2}, *frames_to_pairs(fields, 2)


def pdebench_groups(folder):
    fields = [noise(steps, 4, 5, 2) for steps in (5, 2, 6)]
    with h5py.File(folder / "reaction.h5", "w") as file:
        for number, values in enumerate(fields):
            file.create_dataset(f"{number:04}/data", data=values, compression="lzf")
            file[f"{number:04}/grid/x"], file[f"{number:04}/grid/t"] = np.arange(4), np.arange(len(values))
    return {"data.history": 2}, *frames_to_pairs([np.moveaxis(values, -1, 1) for values in fields], 2)


def cosmoflow(folder):
    counts, parameters = RANDOM.poisson(3, size=(6, 3, 3, 3, 4)).astype("i2"), noise(6, 4)
    for number in range(6):
        with h5py.File(folder / f"univ_{number}.hdf5", "w") as file:
            file["full"], file["unitPar"], file["physPar"] = counts[number], parameters[number], noise(4)
    return {}, np.moveaxis(counts, -1, 1), parameters


def era5(folder):
    """Packed, with a sea temperature that is missing on land, and a file for each year."""
    land, years = RANDOM.random((1, 4, 6)) < 0.3, []
    for year in range(2):
        counts = RANDOM.integers(-30000, 30000, size=(2, 6, 4, 6), dtype="i2")
        counts[0][:, land[0]] = -32767
        with h5py.File(folder / f"{year}.nc", "w") as file:
            for name, size in [("time", 6), ("latitude", 4), ("longitude", 6)]:
                file.create_dataset(name, data=np.arange(size)).make_scale()
            file["lsm"], file["sst"], file["t2m"] = land[0].astype("f4"), *counts
            for name in ("lsm", "sst", "t2m"):
                for axis, scale in zip(
                    file[name].dims, ["time", "latitude", "longitude"][-file[name].ndim :], strict=True
                ):
                    axis.attach_scale(file[scale])
            for name in ("sst", "t2m"):
                file[name].attrs.update(scale_factor=1e-3, add_offset=280.0 + year, _FillValue=np.int16(-32767))
        years.append(np.where(counts == -32767, np.nan, counts * 1e-3 + 280 + year).swapaxes(0, 1))
    return {"data.lead": 2}, *frames_to_pairs(years, 1, 2, [land, land])


LAYOUTS = {
    writer.__name__: writer
    for writer in (the_well, pdebench_tensor, pdebench_darcy, pdebench_fields, pdebench_groups, cosmoflow, era5)
}

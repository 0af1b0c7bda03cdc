"""Maps: where a pattern lands in the picture, in which units, and what is stippled."""

import io
import sys

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot

import streampca as sp
from streampca.cli import main
from streampca.plot.cells import in_map_order, locate

cartopy = pytest.importorskip("cartopy")
crs = pytest.importorskip("cartopy.crs")
shapefile = pytest.importorskip("shapefile")

INDEX = xr.DataArray(np.random.default_rng(0).normal(size=6), dims="time")
GLOBE = xr.Dataset(coords={"lat": np.arange(87.5, -90, -5), "lon": np.arange(0.0, 360, 5)})


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """Cartopy finds its data in an empty folder, and "downloads" from a file that is not there."""
    from cartopy.io.shapereader import NEShpDownloader

    downloader = NEShpDownloader.default_downloader()
    downloader.url_template = (tmp_path / "absent.zip").as_uri()
    monkeypatch.setitem(cartopy.config, "downloaders", {("shapefiles", "natural_earth"): downloader})
    for key in "data_dir", "pre_existing_data_dir":
        monkeypatch.setitem(cartopy.config, key, tmp_path)
    monkeypatch.setattr("streampca.plot.projections._PIXELS_PER_INCH", 30)
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture
def coast(tmp_path):
    """A coarse coastline along 20°W."""
    with shapefile.Writer(tmp_path / "shapefiles/natural_earth/physical/ne_110m_coastline") as file:
        file.field("name")
        file.line([[(-20, 30), (-20, 70)]])
        file.record("coast")


def hill(lon, lat, x, y):
    """A field that is 1 at (x, y) and falls off within about 12 degrees."""
    lon, lat, x, y = map(np.deg2rad, (lon, lat, x, y))
    return np.exp(45 * (np.sin(lat) * np.sin(y) + np.cos(lat) * np.cos(y) * np.cos(lon - x) - 1))


def model_of(pattern):
    return sp.PCA(1).fit((INDEX * pattern).rename("slp").assign_attrs(units="hPa"))


def colours_at(ax, *places):
    """The rendered colour at each longitude and latitude."""
    ax.figure.canvas.draw()
    pixels, points = np.asarray(ax.figure.canvas.buffer_rgba()).astype(int), np.array(places, float)
    if hasattr(ax, "projection"):
        points = ax.projection.transform_points(crs.PlateCarree(), *points.T)[:, :2]
    x, y = ax.transData.transform(points).astype(int).T
    return pixels[len(pixels) - 1 - y, x, :3]


def red_at(ax, *places):
    return [bool(red - blue > 50) for red, _, blue in colours_at(ax, *places)]


def regression_of(slope):
    slope = slope.assign_attrs(units="K")
    return xr.Dataset(
        {"slope": slope, "correlation": slope / 4, "p_value": 1 / (1 + slope), "significant": slope > 0.5},
        attrs={"alpha": 0.05, "lag": "0"},
    )


def dots_of(ax):
    (dots,) = (artist for artist in ax.collections if artist.get_label() == "significant")
    return np.asarray(dots.get_offsets())


def test_patterns_are_in_the_units_of_the_data():
    values = np.random.default_rng(1).normal(size=(30, 3, 4))
    coords = {"lat": [0.0, 30, 60], "lon": [0.0, 10, 20, 30]}
    data = xr.DataArray(values, coords, ("time", "lat", "lon"), attrs={"units": r"$\bad{$"})
    pca = sp.PCA(1, weights="coslat", standardize=True).fit(data)
    scores = pca.transform(data).sel(mode=1)
    expected = {
        None: (xr.cov(data, scores / scores.std(ddof=1), "time"), r"\$\bad{\$"),
        "correlation": (xr.corr(data, scores, "time"), "correlation"),
        "components": (pca.components()[0], "component"),
    }
    for kind, (pattern, label) in expected.items():
        ax, bar = sp.plot.component(pca, kind=kind).axes
        np.testing.assert_allclose(ax.collections[0].get_array(), pattern)
        assert bar.get_ylabel() == label
    assert sp.plot.component(sp.SparsePCA(1, n_nonzero=3).fit(data)).axes[1].get_ylabel() == "component"


def test_columns_in_different_units_share_no_physical_axis():
    table = xr.Dataset({"a": INDEX.assign_attrs(units="K"), "b": (INDEX**2).assign_attrs(units="Pa")})
    assert sp.plot.component(sp.PCA(1).fit(table)).axes[0].get_ylabel() == "component"
    table["b"].attrs["units"] = "K"
    assert sp.plot.component(sp.PCA(1).fit(table)).axes[0].get_ylabel() == "K"


@given(st.integers(0, 71), st.integers(2, 72), st.sampled_from([0, -180]), st.randoms())
def test_a_box_is_one_piece_in_any_order_and_convention(first, count, start, random):
    columns = 5.0 * (first + np.arange(count))
    shuffled = np.array(random.sample(list(columns), count))
    coords = {"lat": [10.0, 0], "lon": (shuffled - start) % 360 + start}
    field = in_map_order(xr.DataArray([shuffled + 1000, shuffled], coords, ("lat", "lon")))
    cells = locate(field, by_grid_mapping=False)
    assert cells.box.width == pytest.approx(5 * count)
    for offset in -2.4, 2.4 - 360:
        assert field.values.ravel()[cells.find(columns + offset, np.ones(count))].tolist() == list(columns)


@pytest.mark.parametrize("layout", ["sorted", "masked", "curvilinear"])
@pytest.mark.parametrize(("west", "east"), [(-90, 40), (120, 250)])
def test_a_box_across_a_meridian_fills_the_axes(layout, west, east):
    pattern = hill(GLOBE.lon, GLOBE.lat, east - 30, 50)
    inside = ((GLOBE.lon - west) % 360 <= east - west) & (GLOBE.lat > 20) & (GLOBE.lat < 80)
    pattern = pattern.where(inside, drop=layout == "sorted")
    if layout == "curvilinear":
        lon, lat = np.meshgrid((GLOBE.lon + 180) % 360 - 180, GLOBE.lat)
        pattern = xr.DataArray(
            pattern.values, {"lon": (("i", "j"), lon), "lat": (("i", "j"), lat)}, ("i", "j")
        )
    ax = sp.plot.component(model_of(pattern)).axes[0]
    np.testing.assert_allclose([*ax.get_xlim(), *ax.get_ylim()], [west, east, 20, 80], atol=4)
    assert red_at(ax, (east - 30, 50), (west + 30, 50)) == [True, False]


@pytest.mark.parametrize("projection", [crs.PlateCarree(180), crs.Robinson(-120), crs.Orthographic(-90, 10)])
def test_a_pattern_lands_in_its_place_on_cartopy_axes(projection):
    ax = pyplot.axes(projection=projection)
    sp.plot.component(model_of(hill(GLOBE.lon, GLOBE.lat, 240, 20)), ax=ax)
    assert red_at(ax, (-120, 20), (-120, -20), (-60, 20)) == [True, False, False]


def test_the_box_of_a_model_is_drawn_in_one_piece():
    box = {"lat": slice(20, 80), "lon": slice(-90, 40)}
    pca = sp.PCA(1, sel=box).fit(INDEX * hill(GLOBE.lon, GLOBE.lat, 0, 50))
    ax = sp.plot.component(pca).axes[0]
    assert (ax.get_xlim(), ax.get_ylim()) == ((-92.5, 42.5), (20, 80))
    assert red_at(ax, (-4, 50), (4, 50), (-60, 50)) == [True, True, False]


def test_a_global_grid_has_no_seam_and_keeps_the_extent_of_the_axes():
    ax = pyplot.axes(projection=crs.PlateCarree())
    ax.set_extent([-20, 20, -10, 10], crs.PlateCarree())
    sp.plot.component(model_of(1 + 0 * GLOBE.lon * GLOBE.lat), ax=ax)
    assert all(red_at(ax, *((x, 0) for x in np.linspace(-6, 6, 200))))
    np.testing.assert_allclose(ax.get_extent(), [-20, 20, -10, 10])


MAPPINGS = {
    "rotated": (
        crs.RotatedPole(-162, 39.25),
        {
            "grid_mapping_name": "rotated_latitude_longitude",
            "grid_north_pole_longitude": -162.0,
            "grid_north_pole_latitude": 39.25,
        },
        ("rlon", "rlat", "degrees", 30, 1),
    ),
    "polar": (
        crs.NorthPolarStereo(-45, 70),
        {
            "grid_mapping_name": "polar_stereographic",
            "straight_vertical_longitude_from_pole": -45.0,
            "latitude_of_projection_origin": 90.0,
            "standard_parallel": 70.0,
        },
        ("x", "y", "km", 4500, 1000),
    ),
}


def mapped(name):
    """A hill at 10°E, 60°N on a grid that has only its grid mapping, and the cells' true positions."""
    system, attrs, (x, y, units, reach, scale) = MAPPINGS[name]
    axis = np.linspace(-reach, reach, 40)
    lon, lat, _ = crs.PlateCarree().transform_points(system, *np.meshgrid(axis * scale, axis * scale)).T
    ellipsoid = {"semi_major_axis": 6378137.0, "inverse_flattening": 298.257223563}
    coords = {dim: (dim, axis, {"units": units}) for dim in (x, y)} | {"crs": ((), 0, attrs | ellipsoid)}
    return xr.DataArray(hill(lon, lat, 10, 60), coords, (x, y)), lon, lat


@pytest.mark.parametrize("name", MAPPINGS)
def test_a_grid_mapping_places_the_cells(name):
    ax = pyplot.axes(projection=crs.Orthographic(0, 50))
    ax.set_global()
    sp.plot.component(model_of(mapped(name)[0]), ax=ax)
    assert red_at(ax, (10, 60), (10, 42), (-30, 60), (50, 60)) == [True, False, False, False]
    assert colours_at(ax, (0, 0)).tolist() == [[255, 255, 255]]


def test_a_polar_grid_is_seen_from_above_the_pole():
    pattern, lon, lat = mapped("polar")
    pattern = (pattern + hill(lon, lat, 0, 90)).assign_coords(
        lon=(pattern.dims, lon), lat=(pattern.dims, lat)
    )
    ax = sp.plot.component(model_of(pattern)).axes[0]
    assert isinstance(ax.projection, crs.NorthPolarStereo)
    assert red_at(ax, (13, 61), (100, 88), (-170, 62)) == [True, True, False]


def test_a_mesh_in_radians_with_levels_and_a_coarse_part_has_no_holes():
    steps = np.arange(2000) + 0.5
    lon, lat = steps * 137.508 % 360, 90 - 2 * np.rad2deg(np.arctan(0.3 * np.sqrt(steps / (2000 - steps))))
    coords = {
        name: ("cell", np.deg2rad(v), {"units": "radian"}) for name, v in [("clon", lon), ("clat", lat)]
    }
    pattern = xr.DataArray(hill(lon, lat, 180, 40), coords, "cell").expand_dims(depth=[5, 50])
    ax = pyplot.axes(projection=crs.PlateCarree())
    sp.plot.component(model_of(pattern), ax=ax)
    assert ax.get_title("left").endswith("depth=5")
    assert np.ma.count_masked(ax.images[-1].get_array()[20:]) == 0
    assert red_at(ax, (177, 40), (-177, 40), (0, 40)) == [True, True, False]


@pytest.mark.parametrize("projection", [None, "auto"])
def test_stippling_covers_what_is_significant(projection):
    slope = hill(GLOBE.lon, GLOBE.lat, 0, 50).sel(lat=slice(80, 20), lon=np.r_[0:45:5, 270:360:5])
    result = regression_of(2 * slope)
    ax, bar = sp.plot.regression(result, projection=projection).axes
    dots = dots_of(ax)
    if projection:
        assert isinstance(ax.projection, crs.LambertConformal)
        dots = crs.PlateCarree().transform_points(ax.projection, *dots.T)
    cells = {(round(x / 5) * 5 % 360, y // 5 * 5 + 2.5) for x, y in dots[:, :2]}
    flags = result.significant.transpose("lon", "lat").to_series()
    assert cells == set(flags.index[flags])
    assert bar.get_ylabel() == "K"


def test_a_regression_on_several_modes_at_stations():
    coords = {"mode": [2, 5], "lon": ("site", [179.0, -179, 175]), "lat": ("site", [0.0, 1, 2])}
    result = regression_of(xr.DataArray([[1.0, 0, 0], [0, 1, 0]], coords, ("mode", "site")))
    assert len(sp.plot.regression(result).axes) == 4
    ax = sp.plot.regression(result, 5, kind="correlation").axes[0]
    assert (ax.get_title("left"), dots_of(ax).tolist()) == ("Correlation with mode 5", [[181, 1]])
    assert dots_of(sp.plot.regression(result.drop_vars("lon"), 5).axes[0]).tolist() == [[1, 1]]
    with pytest.raises(sp.InputError, match="has 2, 5"):
        sp.plot.regression(result, 1)


def test_a_lagged_regression_of_several_variables_on_named_indices():
    slope = xr.DataArray([[1.0, 0], [0, 1]], {"mode": ["nao", "pdo"]}, ("mode", "site"))
    fields = {"u": regression_of(slope), "v": regression_of(3 * slope)}
    result = xr.Dataset({f"{key}_{name}": maps[key] for name, maps in fields.items() for key in maps})
    ax = sp.plot.regression(result.assign_attrs(lag="10D"), "pdo", variable="v").axes[0]
    assert (ax.get_title("left"), dots_of(ax).tolist()) == ("Regression on pdo, lag 10D, v", [[1, 3]])
    with pytest.raises(sp.InputError, match="choose from u, v"):
        sp.plot.regression(result, variable="w")


@pytest.mark.filterwarnings("ignore:Downloading")
def test_coastlines_fall_back_on_the_scale_that_is_at_hand(coast):
    pca = model_of(hill(GLOBE.lon, GLOBE.lat, 330, 50).sel(lat=slice(70, 30), lon=slice(320, 355)))
    ax = pyplot.axes(projection=crs.PlateCarree())
    sp.plot.component(pca, coastlines=True, ax=ax)
    assert colours_at(ax, *((x, 33) for x in np.linspace(-20.2, -19.8, 9))).min() < 150
    with pytest.raises(sp.InputError, match=r"ne_10m_coastline\.zip into .*physical"):
        sp.plot.component(pca, coastlines="10m")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"projection": "flat"}, "choose from auto, plate-carree"),
        (lambda: {"projection": "robinson:west"}, "not a central longitude"),
        (lambda: {"projection": crs.Orthographic(0, -90)}, "outside this projection"),
        (lambda: {"projection": "south-polar-stereo"}, "other hemisphere"),
        (lambda: {"coastlines": "fine"}, "110m, 50m, 10m"),
        (lambda: {"kind": "slope"}, "choose from covariance"),
        (lambda: {"coastlines": True, "ax": pyplot.axes()}, "no projection"),
        (lambda: {"projection": "robinson", "ax": pyplot.axes(projection=crs.Mercator())}, "already"),
    ],
)
def test_what_cannot_be_drawn_is_refused(options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.plot.component(model_of(hill(GLOBE.lon, GLOBE.lat, 0, 50).sel(lat=slice(80, 20))), **options())


@pytest.mark.parametrize(
    ("name", "attrs", "down"),
    [
        ("depth", {}, True),
        ("level", {"units": "hPa"}, True),
        ("lev", {"positive": "down"}, True),
        ("z", {}, False),
    ],
)
def test_a_section_has_the_sky_at_its_top(name, attrs, down):
    coords = {"lat": [0.0, 30, 60], name: (name, [100.0, 500, 900], attrs)}
    pattern = xr.DataArray([[2.0, 0, -1]] * 3, coords, ("lat", name))
    ax = sp.plot.component(model_of(pattern)).axes[0]
    assert (ax.get_xlabel(), ax.yaxis_inverted()) == ("lat", down)
    assert red_at(ax, (30, 100), (30, 900)) == [True, False]


def test_given_modes_are_drawn_without_shares():
    pca = sp.PCA.from_components(np.eye(3)[:2], [2, 1])
    for scores, panels in (None, 2), (pca.transform(np.eye(3)), 4):
        figure = sp.plot.summary(pca, scores)
        assert (figure.get_suptitle(), len(figure.axes)) == ("2 given modes of 3 features", panels)
        assert figure.axes[0].get_title("left") == "Mode 1"
    with pytest.raises(sp.InputError, match="needs the total variance"):
        sp.plot.scree(pca)


def test_axes_that_only_have_the_names_of_angles_keep_every_cell():
    values = np.arange(12.0).reshape(3, 4)
    pca = model_of(xr.DataArray(values, {"lat": [0, 100, 200], "lon": [0, 360, 720, 1080]}))
    (mesh,) = sp.plot.component(pca).axes[0].collections
    np.testing.assert_allclose(mesh.get_array(), values * float(INDEX.std(ddof=1)), atol=1e-12)


def test_features_with_no_position_are_kept_off_a_map():
    pca = model_of(mapped("rotated")[0].drop_vars("crs"))
    with pytest.raises(sp.InputError, match="cannot place"):
        sp.plot.component(pca, ax=pyplot.axes(projection=crs.PlateCarree()))


def test_only_projections_need_cartopy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cartopy", None)
    monkeypatch.delitem(sys.modules, "streampca.plot.projections")
    pattern, lon, lat = mapped("polar")
    pca = model_of(pattern.assign_coords(lon=(pattern.dims, lon), lat=(pattern.dims, lat)))
    assert sp.plot.component(pca).axes[0].get_ylim()[1] == 90
    with pytest.raises(ImportError, match=r"streampca\[maps\]"):
        sp.plot.component(pca, projection="auto")


def test_a_real_ocean_grid_has_land_where_the_continents_are(shared):
    ax = pyplot.axes(projection=crs.Robinson(73))
    sp.plot.component(sp.PCA(1).fit(shared / "nemo_split"), ax=ax)
    colours = colours_at(ax, (20, 10), (135, -25), (73, -20), (180, 0), (0, 80))
    assert (colours == 189).all(1).tolist() == [True, True, False, False, False]


def test_the_command_draws_one_mode_and_a_regression(coast, tmp_path, monkeypatch):
    def run(line, status=0):
        result = CliRunner().invoke(main, f"plot {line} -o map.png --overwrite --dpi 40".split())
        assert result.exit_code == status, result.output
        return result.output if status else pyplot.imread("map.png")

    def picture(figure):
        figure.savefig(file := io.BytesIO(), dpi=40)
        return pyplot.imread(io.BytesIO(file.getvalue()))

    monkeypatch.chdir(tmp_path)
    pattern = hill(GLOBE.lon, GLOBE.lat, 0, 50)
    (pca := model_of(pattern)).save("model.nc")
    (result := regression_of(pattern)).to_netcdf("map.nc")
    (INDEX * pattern).to_netcdf("data.nc")
    expected = sp.plot.component(pca, kind="components", projection="mollweide:0", coastlines=True)
    drawn = run("model.nc --mode 1 --var slp --kind components --projection mollweide:0 --coastlines")
    np.testing.assert_array_equal(drawn, picture(expected))
    np.testing.assert_array_equal(run("map.nc"), picture(sp.plot.regression(result)))
    assert "leave out INPUT" in run("map.nc data.nc", 1)
    assert "--mode" in run("model.nc data.nc --mode 1", 1)
    assert "add --mode" in run("model.nc --var slp", 1)
    assert "not a streampca model" in run("data.nc", 1)

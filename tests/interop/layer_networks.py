"""Tiny networks that between them have every type of layer, and every key off its default."""

from networks.layers_file import key_value
from tiny_networks import ADAMW, Layers, Network


def layers(text: str) -> Layers:
    """Each line is a layer's name, type and keys."""
    result = {}
    for name, layer_type, *words in map(str.split, text.strip().splitlines()):
        result[name] = {"type": layer_type}
        for key, items in (word.split("=") for word in words):
            result[name][key] = items.split(",") if key == "inputs" else key_value(key, items.split(","))
    return result


SIGNALS = layers("""
    wrapped conv1d channels=6 kernel=4 padding=3 dilation=2 groups=2 padding_mode=circular
    elu elu alpha=0.7
    mirrored conv1d channels=6 kernel=3 stride=2 padding=2 padding_mode=reflect bias=false
    norm batch_norm momentum=0.3 epsilon=0.01
    wider conv_transpose1d channels=4 kernel=3 stride=3 padding=1 output_padding=2 dilation=2 groups=2
    waves spectral_conv channels=6 modes=7
    most max_pool kernel=3 stride=2 padding=1 dilation=2 ceil_mode=true
    held conv1d channels=4 kernel=3 padding=2 padding_mode=replicate frozen=bias
    mean avg_pool kernel=4 stride=3 padding=2 ceil_mode=true count_include_pad=false
    stretched upsample scale=1.7 mode=linear
    left adaptive_avg_pool size=5
    padded pad sides=2,-3,1,1 value=0.5 inputs=elu
    some slice dim=-1 start=-15 stop=-1 step=2
    plain conv1d channels=4 kernel=2 padding=1
    nearest upsample scale=2.3
    right adaptive_max_pool size=5
    where coordinates dim=2 low=-1 high=2 endpoint=true
    all spectral_conv channels=4 modes=8 bias=false complex=false inputs=right
    joined concat inputs=left,all,where
    last conv1d channels=3 kernel=1
""")
IMAGES = layers("""
    stem conv2d channels=8 kernel=3,2 stride=1,2 padding=2,1 dilation=2,1 bias=false
    norm batch_norm tensors=Norm.gain,Norm.shift,Norm.mean,Norm.variance,Norm.count
    relu relu inplace=true
    most max_pool kernel=3,2 stride=2,1 padding=1,0 ceil_mode=true
    depthwise conv2d channels=16 kernel=3 padding=1 groups=8 padding_mode=reflect
    fixed batch_norm training=false frozen=weight
    gelu gelu
    grouped conv2d channels=8 kernel=2,3 padding=1,2 dilation=2 groups=4 padding_mode=replicate bias=false
    bare batch_norm affine=false
    squeezed mean dims=2,-1 keepdim=true inputs=most
    excited conv2d channels=8 kernel=1
    gate sigmoid
    gated multiply inputs=bare,gate
    skipped dropout rate=0 mask_axes=0
    sum add inputs=skipped,most
    once conv2d channels=8 kernel=3 padding=1 padding_mode=circular tensors=twin.weight,twin.bias
    tanh tanh
    again conv2d channels=8 kernel=3 stride=2 padding=1 tensors=twin.weight,twin.bias
    wider conv_transpose2d channels=6 kernel=2,3 stride=2 padding=0,1 output_padding=1,0 dilation=1,2 groups=2
    groups group_norm groups=3 epsilon=0.1
    mean avg_pool kernel=3 stride=2 padding=1,0 ceil_mode=true
    smooth upsample size=7,5 mode=linear align_corners=true
    left adaptive_avg_pool size=3,2
    exact upsample scale=0.7,1.5 mode=nearest_exact inputs=sum
    right adaptive_max_pool size=3,2
    joined concat inputs=left,right
    flat flatten
    last linear features=5
""")
VOLUMES = layers("""
    stem conv3d channels=4 kernel=3,2,3 padding=1,1,2 dilation=1,2,2 groups=2 padding_mode=circular
    silu silu
    down conv3d channels=6 kernel=3 stride=2,1,2 padding=1 bias=false
    norm batch_norm
    most max_pool kernel=2 stride=1,2,1 padding=1,0,1 dilation=1,1,2 ceil_mode=true
    up conv_transpose3d channels=4 kernel=2,3,2 stride=2,2,1 padding=1,0,0 output_padding=1,1,0 bias=false
    groups group_norm groups=2 affine=false
    mirrored conv3d channels=4 kernel=2 padding=1,0,1 padding_mode=reflect
    mean avg_pool kernel=2,3,2 padding=1 count_include_pad=false
    smooth upsample scale=1.5,2,1 mode=linear
    left adaptive_avg_pool size=3,2,4
    waves spectral_conv channels=4 modes=3,4,4 odd_shift=true inputs=silu
    pointwise conv1d channels=6 kernel=1 groups=2
    held conv3d channels=2 kernel=3,1,2 stride=1,2,1 padding=2,0,1 padding_mode=replicate
    nearest upsample size=4,5,9
    right adaptive_max_pool size=3,2,4
    where coordinates
    joined concat inputs=left,right,where
    last conv3d channels=2 kernel=1
""")
TOKENS = layers("""
    patches conv2d channels=12 kernel=2 stride=2
    rows reshape shape=0,-1
    tokens permute order=0,2,1
    token parameter shape=1,1 value=0.3
    spread expand shape=-1,12
    longer concat inputs=spread,tokens
    places parameter shape=7,12 deviation=0.5 tensors=Places
    table constant shape=12 value=0.25
    still parameter shape=7,1 value=0.5 frozen=weight
    start add inputs=longer,places,table,still
    norm layer_norm epsilon=0.01
    qkv linear features=36
    heads attention heads=2
    out linear features=12 frozen=weight,bias
    drop dropout rate=0
    sum add inputs=start,drop
    rms rms_norm
    qkv2 linear features=36 bias=false
    causal attention heads=4 causal=true score_scale=0.9
    both layer_norm axes=2 bias=false
    across permute order=0,2,1
    scores matmul inputs=rms,across
    cooler affine factor=0.2 offset=-0.5
    shares softmax dim=1
    mixed matmul inputs=shares,sum
    split reshape shape=7,3,4
    stacked permute order=0,2,1,3
    turn constant shape=4,6 value=0.3 persistent=false
    turned matmul inputs=stacked,turn
    bare rms_norm axes=2 affine=false epsilon=0.1
    total sum dims=1
    plain layer_norm affine=false
    sin sin
    cos cos inputs=plain
    exp exp
    abs abs inputs=total
    above affine offset=0.5
    log log
    root power exponent=-0.5 inputs=above
    cube power exponent=3 inputs=sin
    soft softplus beta=2.5 inputs=plain
    clamp clamp min=-0.4 max=0.9 inputs=plain
    leaky leaky_relu negative_slope=0.3 inputs=plain
    product multiply inputs=exp,root,soft
    joined concat dim=-1 inputs=product,log,cube,clamp,leaky
    gelu gelu_tanh
    column sum dims=1 keepdim=true
    flat flatten
    hidden linear features=8 bias=false
    features batch_norm training=false
    last mean dims=1
""")
OPERATOR = layers("""
    where coordinates
    joined concat inputs=input,where
    lift conv1d channels=6 kernel=1
    waves spectral_conv channels=6 modes=4,6 odd_shift=true
    skip conv1d channels=6 kernel=1 bias=false inputs=lift
    sum add inputs=waves,skip
    gelu gelu
    rising spectral_conv channels=4 modes=3,4 lowest_modes=0 bias=false
    falling spectral_conv channels=4 modes=3,4 lowest_modes=-3 complex=false frozen=bias inputs=gelu
    every spectral_conv channels=4 modes=12 inputs=gelu
    gain parameter shape=4,1,1 value=1
    gated multiply inputs=gain,every
    blocks add inputs=rising,falling,gated
    wrapped pad sides=2,1,0,3 padding_mode=circular
    mirrored pad sides=1,2,3,0,1,0 padding_mode=reflect
    held pad sides=-1,2 padding_mode=replicate
    cropped pad sides=-3,-4,-4,-2
    channels dropout rate=0 mask_axes=1
    change conv2d channels=2 kernel=1
    newest slice dim=1 start=1 inputs=input
    next add inputs=change,newest
""")

# Weight decay would outweigh a small gradient, and so hide a fault in it.
GENTLE = {"optimizer.weight_decay": 0}
NETWORKS = {
    "signals": Network(SIGNALS, (4, 19), (3, 5), keys=GENTLE | {"model.loss": "l1", "data.normalize": "both"}),
    "images": Network(
        IMAGES, (3, 11, 9), (), classes=5, keys=GENTLE | {"model.norm_group": 3, "model.norm_epsilon": 0.001}
    ),
    "volumes": Network(
        VOLUMES, (2, 5, 6, 7), (2, 3, 2, 4), keys=GENTLE | {"model.loss": "relative_l2", "model.norm_group": 2}
    ),
    "tokens": Network(TOKENS, (2, 4, 6), (1,), keys=GENTLE | {"data.normalize": "inputs"}),
    "operator": Network(OPERATOR, (3, 9, 10), (2, 9, 10), keys=ADAMW | {"data.normalize": "both"}),
}
OTHER_GRIDS = {"signals": (24,), "images": (14, 12), "volumes": (6, 7, 5), "operator": (14, 7)}

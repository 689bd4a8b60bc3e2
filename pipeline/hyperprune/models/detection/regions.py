"""What lies between the stages of Faster R-CNN: proposing regions, and pooling their features.

Both give what torchvision's code does, but in shapes that do not depend on the data, as tracing needs.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.models.detection.losses import areas
from hyperprune.models.detection.one_stage import OneStage
from hyperprune.models.detection.raw import clipped
from hyperprune.models.detection.suppression import nms
from hyperprune.structure.resize import Size
from hyperprune.structure.rules import register_rule

_LAST = -1e9  # the logit of a region that is not to be proposed


class Proposing(nn.Module):
    """Gives each picture equally many regions, in the pixels that the network saw, and says which are real.

    Where too few are left, they are repeated, so that BatchNorm in a box head sees nothing unusual.
    """

    proposes = True

    @torch.no_grad()
    def forward(self, first: OneStage, rpn: Any, trained: int) -> tuple[Tensor, Tensor]:
        """In training there are at most `trained`, which may score as low as they like."""
        logits, size = first.logits[..., 0].float(), first.pyramid.sizes.seen
        rows, levels, start = [], [], 0
        for level, count in enumerate(first.pyramid.counts):
            best = min(count, rpn.pre_nms_top_n())
            rows.append(start + logits[:, start : start + count].topk(best).indices)
            levels.append(torch.full((best, 1), float(level), device=logits.device))
            start += count
        apart = (max(size) + 1) * torch.cat(levels)  # so that no level suppresses another's
        wanted = min(len(apart), rpn.post_nms_top_n(), trained if self.training else math.inf)
        anchors, places = first.coding.anchors(first.pyramid, logits.device), torch.arange(wanted).to(rows[0])
        regions, real = [], []
        for picture in range(len(first)):
            chosen = torch.cat([each[picture] for each in rows])
            boxes = first.coding.decoded(first.offsets[picture][chosen].float(), anchors[chosen])
            boxes, scores = clipped(boxes, size), logits[picture][chosen]
            sound = (boxes[:, 2:] - boxes[:, :2]).amin(1) >= rpn.min_size
            boxes = boxes.where(sound[:, None], boxes.new_tensor([0, 0, 1, 1]))
            sound = sound & (scores.sigmoid() >= (0 if self.training else rpn.score_thresh))
            kept = nms(boxes + apart, scores.where(sound, _LAST), rpn.nms_thresh, int(wanted))
            rounds = places.div(kept.size(0), rounding_mode="trunc")
            kept = kept[places - rounds * kept.size(0)]
            regions.append(boxes[kept])
            real.append(sound[kept] & (rounds == 0))
        return torch.stack(regions), torch.stack(real)


class Pooling(nn.Module):
    """RoIAlign (He et al., Mask R-CNN, ICCV 2017), from the level of the pyramid that suits each region."""

    def forward(self, maps: Sequence[Tensor], regions: Tensor, size: Size, how: Any) -> Tensor:
        """`regions` is N×1×R×4, and so has no axis of channels. `how` is a `MultiScaleRoIAlign`."""
        from torchvision.ops import roi_align

        pictures, _, count, _ = map(int, regions.shape)
        owners = torch.arange(pictures * count, device=regions.device).div(count, rounding_mode="trunc")
        rois = torch.cat([owners[:, None].float(), regions.reshape(-1, 4).float()], 1)
        halvings = [round(math.log2(size[0] / int(x.shape[2]))) for x in maps]
        octaves = (areas(rois[:, 1:]).sqrt() / how.canonical_scale).log2()
        levels = (how.canonical_level + octaves + 1e-6).floor().clamp(halvings[0], halvings[-1]) - halvings[0]
        levels = levels.clamp(max=len(maps) - 1)
        rows, parts = [torch.where(levels == level)[0] for level in range(len(maps))], []
        for x, own, halved in zip(maps, rows, halvings, strict=True):
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            parts.append(
                roi_align(x, rois[own].to(x.dtype), how.output_size, 0.5**halved, how.sampling_ratio)
            )
        joined = torch.cat(parts)
        parts.clear()  # they take 50 MB for a picture
        shape = pictures * count, int(maps[0].shape[1]), *how.output_size
        return joined.index_select(0, torch.cat(rows).argsort()).reshape(shape)


register_rule(Pooling, channelwise=True)

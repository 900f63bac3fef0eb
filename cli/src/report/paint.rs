//! How each series of a chart is painted, so that no two of one chart look alike.
//!
//! A model's hue is on its parts and, greyed, on its process. The shade says which part. Buffers, which
//! come and go, are hatched. Where a colour has to be used again, the texture differs.

use shardlock_check::PeakHolder;
use shardlock_core::{Holder, ModelId, Part};

/// The patterns that the classes `t1` to `t4` of the style sheet fill with.
pub(super) const TEXTURES: &str = r#"<svg class="textures" aria-hidden="true"><defs>
<pattern id="rising" width="5" height="5" patternUnits="userSpaceOnUse" patternTransform="rotate(45)"><path d="M2 0V5"/></pattern>
<pattern id="dots" width="5" height="5" patternUnits="userSpaceOnUse"><circle cx="2" cy="2" r="0.5"/></pattern>
<pattern id="falling" width="5" height="5" patternUnits="userSpaceOnUse" patternTransform="rotate(-45)"><path d="M2 0V5"/></pattern>
<pattern id="level" width="4" height="4" patternUnits="userSpaceOnUse"><path d="M0 2H4"/></pattern>
</defs></svg>"#;
const TEXTURE_COUNT: usize = 4;
/// How many hues the style sheet has for models, and how many for buffers.
const HUES: usize = 6;

pub(super) struct Paint {
    /// Classes of the style sheet.
    colour: String,
    /// 0 is plain.
    texture: usize,
}

impl Paint {
    pub(super) fn for_each(holders: &[PeakHolder]) -> Vec<Self> {
        let mut paints: Vec<Self> = Vec::new();
        let mut hatched = 0;
        for &holder in holders {
            let (colour, first_texture) = match own_colour(holder) {
                Some(colour) => (colour, 0),
                None => {
                    hatched += 1;
                    (format!("b{}", (hatched - 1) % HUES), 1)
                }
            };
            let uses = paints.iter().filter(|paint| paint.colour == colour).count();
            paints.push(Self { colour, texture: (first_texture + uses) % (TEXTURE_COUNT + 1) });
        }
        paints
    }

    /// A rectangle with the attributes `place`, and `title` inside it.
    pub(super) fn rect(&self, place: &str, title: &str) -> String {
        let mut svg = format!(r#"<rect class="{}" {place}>{title}</rect>"#, self.colour);
        if self.texture > 0 {
            svg += &format!(r#"<rect class="texture t{}" {place}/>"#, self.texture);
        }
        svg
    }
}

fn own_colour(holder: PeakHolder) -> Option<String> {
    let of_model = |model: ModelId, shade: &str| format!("m{} {shade}", model.index() % HUES);
    Some(match holder {
        PeakHolder::Lasting(Holder::Part(id)) => match id.part {
            Part::Weights => of_model(id.model, "weights"),
            Part::Optimizer | Part::Kv => of_model(id.model, "state"),
            Part::Grads => of_model(id.model, "grads"),
            _ => of_model(id.model, "adapter"),
        },
        PeakHolder::Lasting(Holder::EngineFloor(model)) => of_model(model, "process"),
        PeakHolder::Lasting(Holder::Floor) => "floor".to_owned(),
        PeakHolder::Lasting(Holder::Cache) => "cache".to_owned(),
        PeakHolder::Working | PeakHolder::Lasting(Holder::Generation(_)) => "working".to_owned(),
        _ => return None,
    })
}

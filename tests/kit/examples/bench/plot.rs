//! Memory against cluster size, as an SVG drawing.

const LEFT: f64 = 60.0;
const RIGHT: f64 = 520.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 310.0;
const COLOURS: [&str; 2] = ["#b35900", "#0b62a4"];

/// Round values from 0 to at least `most`.
fn ticks(most: f64) -> Vec<f64> {
    let mut steps = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)));
    let step = steps.find(|step| step * 6.0 >= most).expect("an endless series");
    (0..=(most / step).ceil() as u32).map(|count| f64::from(count) * step).collect()
}

fn text(x: f64, y: f64, anchor: &str, colour: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{words}</text>"#)
}

/// Each point is a number of volumes, and the MiB of the two sidecars that `names` names.
pub fn memory(names: [&str; 2], points: &[(usize, [f64; 2])]) -> String {
    let across = ticks(points.iter().map(|(size, _)| *size as f64).fold(1.0, f64::max));
    let up = ticks(points.iter().flat_map(|(_, peaks)| *peaks).fold(1.0, f64::max));
    let x = |size: f64| LEFT + (RIGHT - LEFT) * size / across[across.len() - 1];
    let y = |mib: f64| BOTTOM - (BOTTOM - TOP) * mib / up[up.len() - 1];

    let mut parts = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 660 360" font-family="sans-serif" font-size="13">"#.into(),
        r#"<rect width="660" height="360" fill="white"/>"#.into(),
        text(16.0, 26.0, "start", "black", "Peak resident memory, MiB"),
        text(f64::midpoint(LEFT, RIGHT), BOTTOM + 40.0, "middle", "black", "Volumes in the cluster"),
    ];
    for &mib in &up {
        parts.push(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#ddd"/>"##, y(mib)));
        parts.push(text(LEFT - 8.0, y(mib) + 4.0, "end", "#555", &mib.to_string()));
    }
    parts
        .extend(across.iter().map(|&size| text(x(size), BOTTOM + 20.0, "middle", "#555", &size.to_string())));
    for (series, (name, colour)) in names.into_iter().zip(COLOURS).enumerate() {
        let places = Vec::from_iter(points.iter().map(|(size, peaks)| (x(*size as f64), y(peaks[series]))));
        let line = Vec::from_iter(places.iter().map(|(x, y)| format!("{x:.1},{y:.1}"))).join(" ");
        parts.push(format!(r#"<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>"#));
        parts.extend(
            places.iter().map(|(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#)),
        );
        if let Some(((x, y), (_, peaks))) = places.last().zip(points.last()) {
            parts.push(text(x + 10.0, y - 14.0, "start", colour, name));
            parts.push(text(x + 10.0, y + 2.0, "start", colour, &format!("{:.0} MiB", peaks[series])));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}

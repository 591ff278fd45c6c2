// Makes strokes from a pointer, and draws those that the server has not yet answered for.

const rounded = (point) => point.map((value) => Math.round(value * 10) / 10);
const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

// `pixel` is the length of a screen pixel in the picture. Returns { stroke, extend, finished }.
export function beginStroke(tool, start, { size, erase, pixel }) {
  const points = [rounded(start)];
  const addBeyond = (least) => (point) => {
    if (distance(point, points.at(-1)) >= least) points.push(rounded(point));
  };
  if (tool === "rectangle") {
    points.push(points[0]);
    return {
      stroke: { tool, points, erase },
      extend: (point) => (points[1] = rounded(point)),
      finished: () => [0, 1].every((axis) => Math.round(points[0][axis]) !== Math.round(points[1][axis])),
    };
  }
  if (tool === "lasso") {
    const stroke = { tool: "shape", rings: [points], erase };
    return { stroke, extend: addBeyond(2 * pixel), finished: () => points.length > 2 };
  }
  const extend = addBeyond(Math.max(2 * pixel, size / 10));
  return {
    stroke: { tool: "brush", points, size, erase },
    extend,
    finished(end) {
      if (end) addBeyond(pixel)(end);
      return true;
    },
  };
}

export function drawStroke(context, stroke, adds) {
  context.globalCompositeOperation = adds ? "source-over" : "destination-out";
  const path = pathOf(stroke);
  if (stroke.tool === "brush") {
    Object.assign(context, { lineWidth: stroke.size, lineCap: "round", lineJoin: "round" });
    context.stroke(path);
  } else {
    context.fill(path, "evenodd");
  }
}

export function pathOf(stroke) {
  const path = new Path2D();
  if (stroke.tool === "rectangle") {
    const [[left, top], [right, bottom]] = stroke.points.map((point) => point.map(Math.round));
    path.rect(left, top, right - left, bottom - top);
    return path;
  }
  for (const ring of stroke.rings ?? (stroke.points ? [stroke.points] : [])) {
    path.moveTo(ring[0][0] - 0.01, ring[0][1]); // a line of no length would give no dot
    for (const point of ring) path.lineTo(...point);
    if (stroke.rings) path.closePath();
  }
  return path;
}

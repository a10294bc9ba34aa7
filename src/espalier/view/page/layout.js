// The shape of a tree: time runs to the right, and each episode ends on a row of its own.

const NODE = { height: 20, row: 25, gap: 20, margin: 14, letter: 6.7 };

const isPlayout = (node) => node.ending === "playout";
const goesOn = (nodes) => nodes.find((node) => !isPlayout(node)) ?? nodes[0];

// An episode reads as a straight line. Playouts hang right under the turn that they are other tries at.
function layOut(roots, width) {
  const lowest = [];  // by column, the last row in use
  let ended = -1;  // the row of the last episode, whose result may reach any column
  const placeAll = (nodes, column, row) => {
    const first = goesOn(nodes), others = nodes.filter((node) => node !== first);
    for (const node of [first, ...others.filter(isPlayout), ...others.filter((one) => !isPlayout(one))]) {
      const below = Math.max(ended, ...lowest.slice(column, isPlayout(node) ? column + 1 : undefined)) + 1;
      const own = node === first ? row : below;
      [node.x, node.y] = [NODE.margin + NODE.gap + column * (width + NODE.gap), NODE.margin + own * NODE.row];
      lowest[column] = own;
      if (node.children.length) placeAll(node.children, column + 1, own);
      else if (!isPlayout(node)) ended = own;
    }
  };
  placeAll(roots, 0, 0);
  return { rows: Math.max(...lowest) + 1, columns: lowest.length };
}

function edge(node, parent, width, isOnPath) {
  const [x, y] = parent ? [parent.x + width, parent.y] : [NODE.margin, NODE.margin];
  const half = NODE.height / 2;
  return svg("path", { class: isOnPath ? "on" : null, d: `M${x},${y + half}h${NODE.gap / 2}V${node.y + half}H${node.x}` });
}

function bringIntoView(frame, x, y, width) {
  if (x < frame.scrollLeft || x + width > frame.scrollLeft + frame.clientWidth) frame.scrollLeft = x - (frame.clientWidth - width) / 2;
  if (y < frame.scrollTop || y + 2 * NODE.row > frame.scrollTop + frame.clientHeight) frame.scrollTop = y - frame.clientHeight / 2;
}

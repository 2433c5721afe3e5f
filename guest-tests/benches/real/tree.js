// @ts-check
// Builds binary trees, walks them, and counts words in a map.

/** @typedef {{left: Tree, right: Tree, value: number} | null} Tree */

/**
 * @param {number} depth
 * @param {number} value
 * @returns {Tree}
 */
function build(depth, value) {
    if (depth === 0) {
        return null;
    }
    return {
        left: build(depth - 1, 2 * value),
        right: build(depth - 1, 2 * value + 1),
        value,
    };
}

/**
 * @param {Tree} tree
 * @returns {number}
 */
function sum(tree) {
    return tree ? (tree.value + sum(tree.left) + sum(tree.right)) % 100003 : 0;
}

let total = 0;
for (let round = 0; round < 300; round++) {
    total = (total + sum(build(16, round))) % 100003;
}

/** @type {Map<string, number>} */
const words = new Map();
for (let i = 0; i < 5000000; i++) {
    const word = "w" + (i % 5003);
    words.set(word, (words.get(word) || 0) + 1);
}
console.log(total, JSON.parse(JSON.stringify([...words])).length);

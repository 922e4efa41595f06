// Saves a plot as a file.
const PNG_WIDTH = 1920;

function asPng(image) {
  const canvas = document.createElement("canvas");
  canvas.width = PNG_WIDTH;
  canvas.height = Math.round((PNG_WIDTH * image.naturalHeight) / image.naturalWidth);
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/png");
}

document.addEventListener("click", ({ target }) => {
  if (!target.dataset?.save) return;
  const figure = target.closest("figure"), image = figure.querySelector("img"), kind = target.dataset.save;
  element("a", { href: kind === "svg" ? image.src : asPng(image), download: `${figure.dataset.name}.${kind}` }).click();
});

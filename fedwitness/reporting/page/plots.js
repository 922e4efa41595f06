"use strict";

const PNG_WIDTH = 1920;

function asPng(image) {
  const canvas = document.createElement("canvas");
  canvas.width = PNG_WIDTH;
  canvas.height = Math.round((PNG_WIDTH * image.naturalHeight) / image.naturalWidth);
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/png");
}

for (const button of document.querySelectorAll("[data-save]")) {
  button.onclick = () => {
    const figure = button.closest("figure"), image = figure.querySelector("img"), link = document.createElement("a");
    link.href = button.dataset.save === "svg" ? image.src : asPng(image);
    link.download = `${figure.dataset.name}.${button.dataset.save}`;
    link.click();
  };
}

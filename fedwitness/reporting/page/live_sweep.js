// Keeps a sweep's page up to date.
let latest;
const showSweep = () => latest && patch(document.querySelector("main"), [...parsed(latest).find((node) => node.nodeName === "MAIN").childNodes]);

followNews(({ page }) => {
  if (page) latest = page;
  if (!page && !hasHeldBack) return;
  hasHeldBack = false;
  showSweep();
});

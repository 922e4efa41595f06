// Asks the server for news while the page is in view. The server works only when it is asked.
const RETRY_MS = 2000;

function followNews(take) {
  let edition = "", version = 0, timer, isAsking = false;

  async function ask() {
    clearTimeout(timer);
    if (document.hidden || isAsking) return;
    isAsking = true;
    let wait = RETRY_MS, problem = "", news;
    try {
      const response = await fetch(`news?edition=${edition}&after=${version}`);
      if (response.ok) news = await response.json();
      else problem = await response.text();
    } catch {
      problem = "fedwitness explore does not answer, so this page is no longer live.";
    }
    byId("connection").hidden = !problem;
    if (byId("connection").textContent !== problem) byId("connection").textContent = problem;
    try {
      if (news) {
        const isFresh = news.edition !== edition;
        ({ edition, version, wait } = news);
        await take(news.items, isFresh, edition);
      }
    } finally {
      isAsking = false;
      timer = setTimeout(ask, wait);
    }
  }

  document.addEventListener("visibilitychange", ask);
  ask();
}

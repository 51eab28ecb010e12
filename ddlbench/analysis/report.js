// Replaces each static picture with an interactive chart that is laid out for the screen.
const narrowScreen = matchMedia(document.querySelector("main").dataset.narrowScreen);
const actions = { export: true, source: false, compiled: false, editor: false };
const WIDEST_PHONE_CHART = 640;

class Chart {
  constructor(figure) {
    this.figure = figure;
    this.stored = JSON.parse(figure.querySelector("script").textContent);
    this.choice = 0;
  }

  specification() {
    const { laptop, phone, phoneWidth } = this.stored;
    if (!phone || !narrowScreen.matches) return laptop;
    const spare = Math.max(Math.min(this.figure.clientWidth, WIDEST_PHONE_CHART) - phoneWidth, 0);
    const spec = { ...phone.spec, width: phone.spec.width + spare };
    return { ...phone, spec, datasets: laptop.datasets };
  }

  async draw() {
    const place = document.createElement("div");
    place.className = "chart";
    const earlier = this.figure.querySelectorAll(".static, .chart");
    this.figure.append(place);
    const options = { renderer: "svg", actions, scaleFactor: { png: 2 } };
    const drawn = await vegaEmbed(place, this.specification(), options);
    this.drawn?.finalize();
    this.drawn = drawn;
    for (const element of earlier) element.remove();
    if (this.stored.labels.length) {
      if (this.choice) await drawn.view.signal("view", this.choice).runAsync();
      drawn.view.addSignalListener("view", (_, choice) => this.onMenu(choice));
    }
    this.nameFiles();
  }

  nameFiles() {
    for (const link of this.figure.querySelectorAll("a[download]")) {
      link.download = `${this.stored.files[this.choice]}.${link.download.split(".").pop()}`;
    }
  }

  onMenu(choice) {
    if (choice === this.choice) return;
    this.choice = choice;
    this.nameFiles();
    const { labels, subjects } = this.stored;
    for (const chart of charts) chart.follow(labels[choice], subjects[choice]);
  }

  // Shows the view with this label, or else one of the same model and dataset, if there is one.
  follow(label, subject) {
    const { labels, subjects } = this.stored;
    let choice = labels.indexOf(label);
    if (choice < 0 && subjects[this.choice] !== subject) choice = subjects.indexOf(subject);
    if (choice < 0 || choice === this.choice) return;
    this.choice = choice;
    this.nameFiles();
    this.drawn?.view.signal("view", choice).runAsync();
  }
}

const charts = [...document.querySelectorAll(".ddlbench-figure")].map((it) => new Chart(it));
const drawAll = () => charts.forEach((chart) => chart.draw());
narrowScreen.addEventListener("change", drawAll);
drawAll();

// JupyterLab gives the page another base address, so a link to a section would load it again.
if (document.querySelector("base")) {
  for (const link of document.querySelectorAll("nav a")) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      document.querySelector(link.hash).scrollIntoView();
    });
  }
}

const form = document.getElementById("calculator");

function updateOutputs() {
  const inputs = [...form.querySelectorAll("input, select")].map((field) => parseFloat(field.value));
  const results = answer(inputs);
  const isValid = isFinite(results[0]);
  for (const output of form.querySelectorAll("output")) {
    const value = results[output.dataset.position];
    output.dataset.value = value;
    if (output.dataset.result === "in_domain") {
      const flag = value ? "Inside the domain" : "Outside the domain: do not rely on this answer";
      output.textContent = isValid ? flag : "These inputs have no answer";
      output.className = value ? "inside" : "outside";
    } else {
      output.textContent = isValid && isFinite(value) ? Number(value.toPrecision(6)) : "-";
    }
  }
}

form.addEventListener("input", updateOutputs);
form.addEventListener("change", updateOutputs);
updateOutputs();

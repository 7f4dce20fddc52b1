//! Measured step times, and those between them.

const MIN_MS: f64 = 1e-3;

/// The milliseconds of a step, by the size of its batch and by the context of each member.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    sizes: Vec<f64>,
    contexts: Vec<f64>,
    /// A row for each context.
    ms: Vec<Vec<f64>>,
}

/// An axis, with the name of its field.
pub type Axis<'a> = (&'static str, &'a [u32]);

impl Table {
    /// A cell that is `None` was not measured. An error begins with the name of the field at fault.
    pub fn new(sizes: Axis, contexts: Axis, cells: &[Vec<Option<f64>>]) -> Result<Self, String> {
        for (name, values) in [sizes, contexts] {
            if values.is_empty() || !values.is_sorted_by(|a, b| a < b) {
                return Err(format!("{name} must be a list of rising numbers"));
            }
        }
        if sizes.1[0] == 0 {
            return Err(format!("{} must begin above 0", sizes.0));
        }
        if cells.len() != contexts.1.len() || cells.iter().any(|row| row.len() != sizes.1.len()) {
            return Err(format!("ms must have a row for each of {}, with a time for each of {}", contexts.0, sizes.0));
        }
        if let Some(bad) = cells.iter().flatten().flatten().find(|ms| !(MIN_MS..=1e7).contains(*ms)) {
            return Err(format!("ms has {bad}, which is not the milliseconds of a step"));
        }
        let numbers = |(_, values): Axis| values.iter().copied().map(f64::from).collect();
        let mut table = Self { sizes: numbers(sizes), contexts: Vec::new(), ms: Vec::new() };
        for (context, row) in numbers(contexts).into_iter().zip(cells) {
            if let Some(row) = table.filled(row) {
                table.contexts.push(context);
                table.ms.push(row);
            } else if table.ms.is_empty() {
                return Err("ms must have a time in its first row".into());
            }
        }
        Ok(table)
    }

    /// The least that a step takes.
    pub fn floor(&self) -> f64 {
        self.ms[0][0]
    }

    pub fn at(&self, size: f64, context: f64) -> f64 {
        let size = Place::on(&self.sizes, size);
        Place::on(&self.contexts, context).read(|row| size.read(|column| self.ms[row][column])).max(MIN_MS)
    }

    /// None if the row is empty. In the first row, a missing cell follows its neighbours. In a later one, it has the
    /// first row's time, and pays for context as the last measured member did.
    fn filled(&self, row: &[Option<f64>]) -> Option<Vec<f64>> {
        let last = row.iter().rposition(Option::is_some)?;
        let (sizes, times): (Vec<f64>, Vec<f64>) =
            self.sizes.iter().zip(row).filter_map(|(&size, &ms)| Some((size, ms?))).unzip();
        let guess = |column: usize| match self.ms.first() {
            Some(first) if column > last => {
                let surcharge = (times[times.len() - 1] - first[last]).max(0.0);
                first[column] + surcharge * self.sizes[column] / self.sizes[last]
            }
            _ => Place::on(&sizes, self.sizes[column]).read(|known| times[known]),
        };
        Some((0..row.len()).map(|column| row[column].unwrap_or_else(|| guess(column))).collect())
    }
}

/// Where a value lies on an axis: between two points, or beyond them.
#[derive(Clone, Copy)]
struct Place {
    below: usize,
    above: usize,
    share: f64,
}

impl Place {
    fn on(axis: &[f64], value: f64) -> Self {
        let above = axis.partition_point(|&point| point < value).max(usize::from(value < 0.0)).min(axis.len() - 1);
        let below = above.saturating_sub(1);
        let share = if above == below { 0.0 } else { (value - axis[below]) / (axis[above] - axis[below]) };
        Self { below, above, share }
    }

    /// Past the last point and below zero the line goes on, unless noise has made it fall.
    fn read(self, at: impl Fn(usize) -> f64) -> f64 {
        let (below, above) = (at(self.below), at(self.above));
        below + (above - below) * if above < below { self.share.clamp(0.0, 1.0) } else { self.share }
    }
}
